/** What must hold before an undo writes to Codis. Whatever fails here has changed nothing. */
import type { StrayChoice } from '../../model/cutover.js';
import { refused } from '../../model/errors.js';
import { describeKeys, isOwnKey } from '../../model/keys.js';
import { counted, sum } from '../../model/quantities.js';
import { ALL_SLOTS } from '../../model/slots.js';
import { allEnded, endsWithin, pause } from '../../model/stop.js';
import type { CutoverReceipt, Topology } from '../../model/topology.js';
import type { Cluster } from '../../product/cluster.js';
import type { SourceGroup } from '../../product/sources.js';
import { checkServerCommands } from '../../sync/check-commands.js';
import { KeyCount, refuseProblems } from '../../sync/findings.js';
import { checkMemory } from '../../sync/memory.js';
import { Sides } from '../../sync/sides.js';
import { Strays } from '../../sync/strays.js';
import { checkValues } from '../../sync/values.js';
import { TargetClient } from '../../target/client.js';
import type { Feed } from '../../transfer/interfaces.js';
import { checkRegistration } from '../check/switch.js';
import { confirmReceipts } from '../receipts.js';
import { withProductLock, withRouter } from '../routes.js';
import { endpointsOf, oldServersAccess, takesWholeTarget } from './ends.js';
import type { CopyBackScope } from './ends.js';
import { findWriters, targetWritten, WriteWatch } from './write-watch.js';

export interface UndoChecks {
  readonly scope: CopyBackScope;
  /** Undefined under `--accept-loss`. */
  readonly receipt: CutoverReceipt | undefined;
  /** For a target that is a Codis product. */
  readonly strays: StrayChoice | undefined;
  readonly allowEviction: boolean;
  /** Undefined in a dry run, which holds no client. */
  readonly maxHoldMs: number | undefined;
}

const WATCH_MS = 2000;
/** Shares of the longest hold, for the look at the target while the proxies are locked. */
const SHARE = { lock: 0.3, watch: 0.4, watchAndReplies: 0.55 };
const MAX_LOCKED_WATCH_MS = 500;
const WRITERS_SHOWN = 5;

/** Returns the target's masters, as they were checked. */
export async function checkUndo(
  cluster: Cluster,
  topology: Topology,
  checks: UndoChecks,
): Promise<readonly SourceGroup[]> {
  const { scope, receipt } = checks;
  const context = scope.target.contextIn(cluster);
  const sources = await scope.target.readSettled();
  const codis = await TargetClient.open(oldServersAccess(cluster));
  try {
    await Sides.use(context, await endpointsOf(cluster, scope, sources, codis), async (sides) => {
      const hasOthers = receipt && (await allEnded(sources.map((source) => confirmReceipts(sides, source, receipt))));
      await checkScope(sides, scope, hasOthers?.includes(true) === true);
      refuseOtherDatabases(sides, scope, sources);
      const keys = (await codis.masters()).flatMap(({ info }) => [...info.keyspace.values()]);
      const strays = new Strays(sides, checks.strays);
      const findings = await allEnded([
        checkServerCommands(context, sides),
        checkValues(context, sides),
        checkMemory(sides, sum(keys), checks.allowEviction),
        checkRegistration(cluster, topology),
        scope.target.isCluster ? Promise.resolve([]) : strays.scan(cluster.signal).then(() => strays.problems),
      ]);
      refuseProblems(findings.flat());
      // Listed before the watch, whose feeds write too. Nothing tells them from forwarding proxies or others' clients.
      const writers = scope.cutover.forward === undefined && takesWholeTarget(scope) ? await findWriters(sides) : [];
      await refuseDirectWrites(cluster, topology, sides, checks);
      warnOfConnectedWriters(cluster, writers);
    });
    return sources;
  } finally {
    codis.close();
  }
}

/** Others' keys must stay out of Codis, and a pattern must leave out none of Codis's own. */
async function checkScope(sides: Sides, { cutover, filter }: CopyBackScope, hasOthers: boolean): Promise<void> {
  if (filter.patterns.length === 0) {
    if (!hasOthers && cutover.receipt?.shared !== true) return;
    throw refused('target-shared', "the target also has keys that are not this product's", {
      hint: "say which are, as with --match 'orders:*'; --match '*' brings back all",
    });
  }
  if (filter.matchesAll) return;
  const left = new KeyCount();
  for await (const { keys } of sides.scanTarget((key) => !isOwnKey(key) && !filter.matches(key))) left.add(keys);
  if (left.count === 0) return;
  const message = `--match leaves out ${counted(left.count, 'key')} of Codis's, whose changes would be lost`;
  throw refused('target-shared', `${message} (such as ${left.examples.join(', ')})`, {
    hint: 'add a --match for them',
  });
}

/** Clients that use such a database have started from an empty one, so its keys cannot simply replace Codis's. */
export function refuseOtherDatabases({ databases }: Sides, scope: CopyBackScope, latest: readonly SourceGroup[]): void {
  const left = databases.leftBehind(latest.map(({ info }) => info));
  if (left.size === 0 || scope.leavesOtherDatabases) return;
  const where = [...left].map(([database, keys]) => `database ${database} has ${counted(keys, 'key')}`).join(', ');
  throw refused('other-databases', `only the target's database ${databases.only} would come back, and its ${where}`, {
    hint: `to leave those keys on the target, add --database ${scope.databases.only}; key import can fetch them afterwards`,
  });
}

/** A client that talks to the target itself cannot be held, and what it writes after the switch back stays there. */
async function refuseDirectWrites(
  cluster: Cluster,
  topology: Topology,
  sides: Sides,
  { scope, maxHoldMs }: UndoChecks,
): Promise<void> {
  const countRequests = async (): Promise<number> => {
    const stats = await allEnded(topology.proxies.map((proxy) => cluster.remotes.proxy(proxy).stats()));
    return sum(stats.map(({ ops }) => ops.total));
  };
  const watch = new WriteWatch(sides, takesWholeTarget(scope));
  const changedDuring = async (milliseconds: number): Promise<readonly Buffer[]> => {
    await watch.begin();
    await pause(milliseconds, cluster.signal);
    const { written, deleted } = await watch.read();
    return written.length > 0 ? written : deleted;
  };
  const feeds: Feed[] = [];
  try {
    await allEnded(sides.sources.map(async (source) => feeds.push(await sides.server(source).watch(() => undefined))));
    const before = await countRequests();
    let written = await changedDuring(WATCH_MS);
    if (written.length > 0 && scope.cutover.forward !== undefined && (await countRequests()) !== before) {
      // The proxies may have made those writes. Only their lock tells.
      written = [];
      if (maxHoldMs === undefined) return;
      // A master that is slow to answer must not hold the clients. The switch looks for such writes again.
      const look = async (): Promise<void> => {
        const looking = changedDuring(Math.min(MAX_LOCKED_WATCH_MS, maxHoldMs * SHARE.watch));
        if (await endsWithin(looking, maxHoldMs * SHARE.watchAndReplies)) written = await looking;
      };
      await withProductLock(cluster, (writer) =>
        withRouter(cluster, writer, async (router) => {
          if (!(await router.ifLockedWithin(ALL_SLOTS, maxHoldMs * SHARE.lock, look))) written = [];
        }),
      );
    }
    if (written.length > 0) throw targetWritten(describeKeys(written));
  } finally {
    await Promise.all(feeds.map((feed) => feed.close()));
  }
}

/** An idle connection is no proof of a writer, as a pool or a shell leaves one. But a slow writer escapes the watch. */
function warnOfConnectedWriters({ report }: Cluster, writers: readonly string[]): void {
  if (writers.length === 0) return;
  const shown = writers.slice(0, WRITERS_SHOWN).join(', ');
  const open = `${counted(writers.length, 'open connection')} to the target, such as ${shown}`;
  report.warn(`a write was the last command of ${open}; what they write after the undo stays on the target`);
}
