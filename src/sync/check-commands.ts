/** Whether the servers allow each command that a run may need, and the target takes the writes of a copy. */
import type { BulkReply, Command } from '../clients/bulk.js';
import type { Context } from '../clients/context.js';
import type { CutoverFinding } from '../model/cutover.js';
import { OWN_KEY_PREFIX } from '../model/keys.js';
import { allEnded } from '../model/stop.js';
import type { SourceGroup } from '../product/sources.js';
import { problem } from './findings.js';
import type { Sides } from './sides.js';
import { PROBE_LIFETIME_MS, withProbeKeys } from '../target/probe-keys.js';
import { whyUnfollowable } from '../transfer/feeds/server-feed.js';
import type { KeyCommand } from '../transfer/redis/destination.js';
import { takesAnyDump } from '../transfer/redis/unsupported-keys.js';
import { serverSide } from '../transfer/redis/value-comparer.js';

/** Each with enough arguments, since a server counts them before it asks its ACL. The key goes first. */
const READS =
  'EXISTS, TYPE, PTTL, GET, STRLEN, GETRANGE 0 0, LLEN, LRANGE 0 0, LINDEX 0, HLEN, HSCAN 0, HGET a, ' +
  'SCARD, SSCAN 0, SISMEMBER a, ZCARD, ZSCAN 0, ZSCORE a';
/** What a source needs too where its dumps do not fit the target. */
const ELEMENT_READS = 'SMEMBERS, HGETALL, ZRANGE 0 0';
/** They are tried on a string, which the others refuse. */
const WRITES =
  'APPEND a, SETRANGE 0 a, HMSET a a, HDEL a, SREM a, ZADD 0 a, ZREM a, LPUSH a, RPUSH a, LSET 0 a, LTRIM 0 0';
const ABSENT_KEY = Buffer.from(`${OWN_KEY_PREFIX}probe:absent`);

export async function checkServerCommands(context: Context, sides: Sides): Promise<CutoverFinding[]> {
  const { sources, target } = sides;
  const onSource = async (source: SourceGroup): Promise<CutoverFinding[]> => {
    const { traits } = sides.server(source).reader;
    const byDumps = (await target.masters()).every((node) => takesAnyDump(traits, node.traits));
    const commands = commandsOn(ABSENT_KEY, `${READS}, DUMP${byDumps ? '' : `, ${ELEMENT_READS}`}`);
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
    return lacking(target.describe(), commands, await target.send(0, commands));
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
  const message = `${server} refuses ${[...names].join(', ')}, which the copy needs`;
  return [
    problem('command-missing', message, 'undo the rename-command, or give the user that right', { count: names.size }),
  ];
}

/** Tries the writes of a copy, in the last database that it needs. */
export function checkWrites({ sources, target, databases }: Sides): Promise<CutoverFinding[]> {
  const database = databases.onTarget(databases.inUse(sources.map(({ info }) => info)).at(-1) ?? 0);
  return withProbeKeys(target, database, async (keys) => {
    const deadline = Date.now() + PROBE_LIFETIME_MS;
    await target.call(
      database,
      keys.flatMap((key): KeyCommand[] => [
        ['SADD', key, 0],
        ['PEXPIREAT', key, deadline],
        ['SISMEMBER', key, 0],
        ['SET', key, '', 'PX', PROBE_LIFETIME_MS],
        ['GETRANGE', key, 0, 0],
        ['PTTL', key],
      ]),
    );
    return [];
  });
}
