/** What works on Codis, and would break in the applications once they use the target. */
import type { Context } from '../../clients/context.js';
import { scanDatabase } from '../../clients/scan.js';
import type { CutoverFinding } from '../../model/cutover.js';
import type { ErrorCode } from '../../model/error-codes.js';
import { isOwnKey } from '../../model/keys.js';
import { counted, formatNumber, sum } from '../../model/quantities.js';
import { allEnded, throwIfStopped } from '../../model/stop.js';
import type { Topology } from '../../model/topology.js';
import type { SourceGroup } from '../../product/sources.js';
import { KeyCount, warning } from '../../sync/findings.js';
import type { Sides } from '../../sync/sides.js';
import { hasEmptyTag } from '../../target/hash-slots.js';

/** A proxy splits these by key. */
// eslint-disable-next-line no-restricted-syntax -- looked up in the proxies' counts, and never sent
const SPLIT_COMMANDS = ['MGET', 'MSET', 'DEL', 'EXISTS'];
/** A proxy sends these to the server of their first key, which is right whenever one group has all the keys. */
const MULTI_KEY_COMMANDS =
  'RPOPLPUSH SMOVE SDIFF SINTER SUNION SDIFFSTORE SINTERSTORE SUNIONSTORE ZINTERSTORE ZUNIONSTORE PFMERGE UNLINK'.split(
    ' ',
  );

/** The proxies' counts say how often a command was called, and not with how many keys. */
export async function checkClientCommands(
  { remotes }: Context,
  topology: Topology,
  sides: Sides,
): Promise<CutoverFinding[]> {
  const answers = await Promise.allSettled(topology.proxies.map((proxy) => remotes.proxy(proxy).stats()));
  const stats = answers.flatMap((answer) => (answer.status === 'fulfilled' ? (answer.value.ops.cmd ?? []) : []));
  const callsOf = (name: string): number => sum(stats.filter(({ opstr }) => opstr === name).map(({ calls }) => calls));
  const ifCalled = (names: readonly string[], code: ErrorCode, effect: string, hint: string): CutoverFinding[] => {
    const examples = names.filter((name) => callsOf(name) > 0);
    if (examples.length === 0) return [];
    const calls = examples.map((name) => `${name} (${counted(callsOf(name), 'call')})`).join(', ');
    return [warning(code, `clients use ${calls}; ${effect}`, hint, { count: sum(examples.map(callsOf)) })];
  };
  const onCluster = ifCalled(
    [...SPLIT_COMMANDS, ...MULTI_KEY_COMMANDS],
    'cross-slot-commands',
    'Redis Cluster refuses a call whose keys are in different slots',
    'use a client that splits such calls, or give the keys of one call one {tag}',
  );
  return [
    ...(sides.target.isCluster ? onCluster : []),
    ...(sides.target.isCluster && sides.databases.only !== undefined
      ? ifCalled(['SELECT'], 'select-used', 'the cluster gets only database 0', 'make the clients use database 0')
      : []),
    ...ifCalled(
      ['EVAL', 'EVALSHA'],
      'scripts-used',
      'the switch loads the scripts that the run has seen, but EVALSHA of any other gets NOSCRIPT on the target; and a script must declare its keys',
      'load the scripts on each master of the target, or make sure that the clients fall back to EVAL',
    ),
  ];
}

/** Scans every name on Codis. */
export async function checkTags({ signal }: Context, sides: Sides): Promise<CutoverFinding[]> {
  if (!sides.target.isCluster) return [];
  const found = new KeyCount();
  const scan = async (source: SourceGroup): Promise<void> => {
    for (const database of sides.databases.inUse([source.info])) {
      for await (const page of scanDatabase(sides.connection(source), database, 2)) {
        throwIfStopped(signal);
        found.add(page.filter((key) => hasEmptyTag(key) && sides.ownerOf(key) === source && !isOwnKey(key)));
      }
    }
  };
  await allEnded(sides.sources.map(scan));
  if (found.count === 0) return [];
  const keys = found.count === 1 ? '1 key has' : `${formatNumber(found.count)} keys have`;
  const message = `${keys} an empty {} tag, which Codis keeps in one slot and Redis Cluster scatters`;
  return [
    warning('empty-tags', message, 'if a command or a script uses several of them, give them a tag with a name', found),
  ];
}
