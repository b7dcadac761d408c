/** Reads the keys of a target. */

import { isReplyError } from '../../clients/redis.js';
import { scanDatabase } from '../../clients/scan.js';
import { readInfo } from '../../clients/server-info.js';
import { failed } from '../../model/errors.js';
import type { CodisError } from '../../model/errors.js';
import { isOwnKey } from '../../model/own-keys.js';
import type { Page } from '../../transfer/interfaces.js';
import type { ValueSide } from '../../transfer/values/side.js';
import type { Databases } from '../databases.js';
import type { Target } from './target.js';

export function targetSide(target: Target, database: number): ValueSide {
  return {
    name: `the target ${target.name}`,
    isOneServer: !target.isCluster,
    send: (commands) => target.send(database, commands),
  };
}

/** Its keys but for this tool's own, under the numbers of Codis's databases. A key can come twice. */
export async function* scanTarget(target: Target, databases: Databases): AsyncGenerator<Page> {
  for (const node of await target.masters()) {
    const connection = await node.connect();
    try {
      for (const database of databases.only === undefined ? await node.databases() : [databases.only]) {
        for await (const keys of scanDatabase(connection, databases.onTarget(database), node.traits.roundTripMs)) {
          yield { database, keys: keys.filter((key) => !isOwnKey(key)) };
        }
      }
    } finally {
      connection.close();
    }
  }
}

export function targetResharded({ name }: Target): CodisError {
  return failed('target-resharded', `the target ${name} was resharded during the comparison`, {
    hint: 'run the command again when the reshard has ended',
  });
}

/** It changes whenever a reshard moves a key, which a scan of one master after another can then miss. */
export async function readReshardState(target: Target): Promise<string> {
  await target.confirmUnchanged();
  if (!target.isCluster) return '';
  const arrivals = (await target.masters()).map(({ control }) =>
    readInfo(control, 'commandstats').then(
      ({ fields }) => fields.get('cmdstat_restore-asking'),
      (error: unknown) => (isReplyError(error) ? undefined : Promise.reject(error as Error)),
    ),
  );
  return [...(await Promise.all(arrivals)), ...target.owners].join();
}
