/** Whether the servers allow each command that a run may need, and the target takes the writes of a copy. */
import { randomUUID } from 'node:crypto';
import type { BulkReply, Command } from '../../clients/bulk.js';
import type { Context } from '../../clients/context.js';
import { LENGTH_COMMANDS } from '../../clients/key-size.js';
import { isReplyError } from '../../clients/redis.js';
import { asList, asText } from '../../clients/resp.js';
import type { Argument, Reply } from '../../clients/resp.js';
import { deleteOwnKeys } from '../../deletion/target-copies.js';
import type { CutoverFinding } from '../../model/cutover.js';
import { OWN_KEY_PREFIX } from '../../model/keys.js';
import { allEnded } from '../../model/stop.js';
import type { SourceGroup } from '../../product/sources.js';
import { problem } from '../../sync/findings.js';
import type { Sides } from '../../sync/sides.js';
import type { TargetClient } from '../../target/client.js';
import { Ledger } from '../../target/ledger.js';
import { whyUnfollowable } from '../../transfer/feeds/server-feed.js';
import type { KeyCommand } from '../../transfer/redis/destination.js';
import { serverSide } from '../../transfer/redis/value-comparer.js';

/** Each with enough arguments, since a server counts them before it asks its ACL. The key goes first. */
const READS =
  'EXISTS, TYPE, PTTL, DUMP, GET, STRLEN, GETRANGE 0 0, LLEN, LRANGE 0 0, LINDEX 0, HLEN, HSCAN 0, HGET a, ' +
  'SCARD, SSCAN 0, SISMEMBER a, ZCARD, ZSCAN 0, ZSCORE a';
/** They are tried on a string, which the others refuse. */
const WRITES =
  'APPEND a, SETRANGE 0 a, HMSET a a, HDEL a, SREM a, ZADD 0 a, ZREM a, LPUSH a, RPUSH a, LSET 0 a, LTRIM 0 0';
const ABSENT_KEY = Buffer.from(`${OWN_KEY_PREFIX}probe:absent`);

export async function checkServerCommands(context: Context, sides: Sides): Promise<CutoverFinding[]> {
  const { sources, target } = sides;
  const onSource = async (source: SourceGroup): Promise<CutoverFinding[]> => {
    const commands = commandsOn(ABSENT_KEY, READS);
    const [reason, answers] = await Promise.all([
      whyUnfollowable(context, source.master),
      serverSide(sides.connection(source), 0).send(commands),
    ]);
    const hint = 'allow that on the server, or promote a replica that allows it';
    return [
      ...(reason === undefined ? [] : [problem('feed-refused', reason, hint)]),
      ...lacking(`server ${source.master}`, commands, answers),
    ];
  };
  const onTarget = withProbeKeys(target, 0, async (keys) => {
    await target.call(
      0,
      keys.map((key) => ['SET', key, '', 'PX', PROBE_LIFETIME_MS]),
    );
    const commands = keys.flatMap((key) => commandsOn(key, `${READS}, ${WRITES}`));
    return lacking(`the target ${target.name}`, commands, await target.send(0, commands));
  });
  return (await allEnded([...sources.map(onSource), onTarget])).flat();
}

function commandsOn(key: Buffer, list: string): Command[] {
  return list.split(', ').map((text) => {
    const [name = '', ...rest] = text.split(' ');
    return [name, key, ...rest];
  });
}

function lacking(server: string, commands: readonly Command[], answers: readonly BulkReply[]): CutoverFinding[] {
  const isRefused = (answer?: BulkReply): boolean =>
    answer instanceof Error && /unknown command|^NOPERM/i.test(answer.message);
  const names = new Set(commands.filter((_, index) => isRefused(answers[index])).map(([name]) => String(name)));
  if (names.size === 0) return [];
  const message = `${server} refuses ${[...names].join(', ')}, which the cutover needs`;
  return [
    problem('command-missing', message, 'undo the rename-command, or give the user that right', { count: names.size }),
  ];
}

const SAMPLED_KEYS = 100;
const SMALL_STRING_BYTES = 4096;
const SMALL_LENGTH = 100;

/** Tries what a copy does: a dump of each group's own making, and the commands that the login may lack. */
export async function checkWrites(sides: Sides): Promise<CutoverFinding[]> {
  const { sources, target, databases } = sides;
  const inUse = databases.inUse(sources.map(({ info }) => info));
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

/** Probe keys expire, in case the check is killed. */
export const PROBE_LIFETIME_MS = 60_000;

/** Gives `use` one unused name for each master, and deletes those keys afterwards. */
export async function withProbeKeys<T>(
  target: TargetClient,
  database: number,
  use: (keys: Buffer[]) => Promise<T>,
): Promise<T> {
  const masters = new Set(target.owners.filter((owner) => owner !== undefined));
  const keys = [...masters].map((master) =>
    Buffer.from(`${OWN_KEY_PREFIX}probe:{${target.sharding.tagOf(target.owners.indexOf(master))}}:${randomUUID()}`),
  );
  const remove = (): Promise<void> => deleteOwnKeys(new Ledger(target, database), keys);
  const result = await use(keys).catch(async (error: unknown) => {
    await remove().catch(() => undefined);
    throw error;
  });
  await remove();
  return result;
}
