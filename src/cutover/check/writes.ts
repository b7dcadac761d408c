/** Whether the target takes the writes of a copy. */
import { asList, asText, isReplyError } from '../../clients/redis.js';
import type { Argument, Reply } from '../../clients/redis.js';
import type { CutoverFinding } from '../../model/cutover-report.js';
import { allEnded } from '../../model/stop.js';
import type { KeyCommand } from '../../transfer/redis/destination.js';
import { LENGTH_COMMANDS } from '../../transfer/redis/scripts.js';
import type { Sides } from '../sides.js';
import type { SourceGroup } from '../sources.js';
import { problem } from './findings.js';
import { PROBE_LIFETIME_MS, withProbeKeys } from './probe.js';

const SAMPLED_KEYS = 100;
const SMALL_STRING_BYTES = 4096;
const SMALL_LENGTH = 100;

/** Tries what a copy does: a dump of each group's own making, and the commands that the login may lack. */
export async function checkWrites(sides: Sides): Promise<CutoverFinding[]> {
  const { sources, target, databases } = sides;
  const inUse = databases.inUse(
    sources.map(({ info }) => info),
    [],
  );
  const dumps = await allEnded(sources.map((source) => smallDump(sides, source, inUse)));
  return withProbeKeys(target, databases.onTarget(inUse.at(-1) ?? 0), async (keys) => {
    const call = (commands: KeyCommand[]): Promise<unknown> =>
      target.call(databases.onTarget(inUse.at(-1) ?? 0), commands);
    const deadline = Date.now() + PROBE_LIFETIME_MS;
    await call(
      keys.flatMap((key): KeyCommand[] => [
        ['SADD', key, 0],
        ['PEXPIREAT', key, deadline],
        ['SISMEMBER', key, 0],
        ['SET', key, '', 'PX', PROBE_LIFETIME_MS],
        ['GETRANGE', key, 0, 0],
        ['PTTL', key],
      ]),
    );
    const restores = sources.map(async ({ master }, index) => {
      const dump = dumps[index];
      try {
        if (dump !== undefined) await call(keys.map((key) => ['RESTORE', key, PROBE_LIFETIME_MS, dump, 'REPLACE']));
        return [];
      } catch (error) {
        if (!isReplyError(error, /payload|Bad data format/)) throw error;
        const message = `the target cannot read the dumps of ${master}, whose format is newer than its own`;
        return [
          problem('dump-incompatible', message, 'use a target of the same kind as that server, and at least as new'),
        ];
      }
    });
    return (await allEnded(restores)).flat();
  });
}

/** Of any small key, so that nothing is written to Codis. Undefined if none is found at once. */
async function smallDump(sides: Sides, source: SourceGroup, databases: readonly number[]): Promise<Buffer | undefined> {
  const database = databases.find((each) => source.info.keyspace.has(each));
  if (database === undefined) return undefined;
  const call = (...command: Argument[]): Promise<Reply> => sides.connection(source).callIn(database, command);
  const [, keys] = asList(await call('SCAN', 0, 'COUNT', SAMPLED_KEYS));
  for (const key of asList(keys) as Buffer[]) {
    const type = asText(await call('TYPE', key));
    const length = await call(LENGTH_COMMANDS[type] ?? 'EXISTS', key).catch((error: unknown) => {
      if (!isReplyError(error, /WRONGTYPE/)) throw error;
    });
    if (!(Number(length) <= (type === 'string' ? SMALL_STRING_BYTES : SMALL_LENGTH))) continue;
    const dump = await call('DUMP', key);
    if (Buffer.isBuffer(dump) && dump.length <= SMALL_STRING_BYTES * SMALL_LENGTH) return dump;
  }
  return undefined;
}
