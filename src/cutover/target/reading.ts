/** Reads the keys of a target. */
import { keyOfRead } from '../../transfer/values/side.js';
import type { ValueSide } from '../../transfer/values/side.js';
import { isOwnKey } from '../../model/own-keys.js';
import { isReplyError } from '../../remote/redis.js';
import { scanDatabase } from '../../remote/scan.js';
import { readInfo } from '../../remote/server-info.js';
import type { TargetNode } from './node.js';
import type { Target } from './target.js';

export function targetSide(target: Target, database: number): ValueSide {
  return {
    name: `the target ${target.name}`,
    isOneServer: !target.isCluster,
    send: (commands) => target.send(database, commands, undefined, keyOfRead),
  };
}

/** The keys of one master but for this tool's own, a page at a time; a key can come twice. */
export async function* scanNode(node: TargetNode, database: number): AsyncGenerator<Buffer[]> {
  if (!(await readInfo(node.control, 'keyspace')).keyspace.has(database)) return;
  const connection = await node.connect();
  try {
    for await (const page of scanDatabase(connection, database, node.traits.roundTripMs)) {
      yield page.filter((key) => !isOwnKey(key));
    }
  } finally {
    connection.close();
  }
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
