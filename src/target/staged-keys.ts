/**
 * An undo replaces keys of which Codis may have the last whole copy. So a big key is built under another name, and
 * renamed once it is whole. Each master lists those names in a set, for whoever clears up after a kill.
 */
import { asList } from '../clients/resp.js';
import { deleteStagedKeys } from '../deletion/own-keys.js';
import { deleteOwnKeys } from '../deletion/target-copies.js';
import { STAGED_PREFIX } from '../model/keys.js';
import { allEnded } from '../model/stop.js';
import type { TargetClient } from './client.js';
import { Ledger } from './ledger.js';
import type { TargetNode } from './node.js';

const INDEX = `${STAGED_PREFIX}index`;

/** Gives an unused name on the key's master. Undefined where that has no RENAME. */
export async function stageKey(target: TargetClient, database: number, key: Buffer): Promise<Buffer | undefined> {
  const staged = Buffer.concat([Buffer.from(`${STAGED_PREFIX}key:`), key]);
  target.addStray(database, staged, target.ownerOf(key, database));
  await deleteOwnKeys(new Ledger(target, database), [staged]);
  // A command goes to the master of its first buffer. A full server refuses the SADD, and then the copy too.
  const [, answer] = await target.send(database, [
    ['SADD', INDEX, staged],
    ['RENAME', staged, staged],
  ]);
  return answer instanceof Error && /no such key/.test(answer.message) ? staged : undefined;
}

export async function removeStagedKeys(target: TargetClient): Promise<void> {
  const clear = async (node: TargetNode): Promise<void> => {
    const connection = await node.connect();
    try {
      for (const database of await node.databases()) {
        const staged = asList(await connection.callIn(database, ['SMEMBERS', INDEX])) as Buffer[];
        if (staged.length === 0) continue;
        await deleteStagedKeys(connection, database, staged);
        await deleteStagedKeys(connection, database, [Buffer.from(INDEX)]);
      }
    } finally {
      connection.close();
    }
  };
  await allEnded((await target.masters()).map(clear));
}
