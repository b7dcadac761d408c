/** Lists the keys of a target, one master after another. */
import { scanDatabase } from '../clients/scan.js';
import { isOwnKey } from '../model/keys.js';
import { allEnded } from '../model/stop.js';
import type { Page } from '../transfer/interfaces.js';
import type { TargetClient } from './client.js';

/** Of one database, or of all. A key can come twice. */
export async function* scanMasters(
  target: TargetClient,
  only?: number,
  masters?: readonly string[],
): AsyncGenerator<Page> {
  for (const node of await (masters ? allEnded(masters.map((each) => target.node(each))) : target.masters())) {
    const connection = await node.connect();
    try {
      for (const database of only === undefined ? await node.databases() : [only]) {
        const isServed = (key: Buffer): boolean => target.ownerOf(key, database) === node.address;
        for await (const keys of scanDatabase(connection, database, node.traits.roundTripMs))
          yield { database, keys: target.kind === 'codis' ? keys.filter(isServed) : keys };
      }
    } finally {
      connection.close();
    }
  }
}

/** Whether the key is one that this copy keeps on the target for itself, such as a set of its ledger. */
export function isKeyOfCopy({ access, ledgerOwner }: TargetClient, key: Buffer): boolean {
  return isOwnKey(key) && [access.product, ledgerOwner].some((name) => key.toString('latin1').endsWith(`}:${name}`));
}
