/** What a worker thread does for a copy between deployments. It claims and writes keys as the engine's thread does. */
import { hasCode } from '../model/errors.js';
import { KeyFilter } from '../model/glob.js';
import { allEnded } from '../model/stop.js';
import type { SourceGroup } from '../product/sources.js';
import { TargetClient } from '../target/client.js';
import { Databases } from '../target/databases.js';
import { LedgerEviction } from '../target/ledger.js';
import type { TargetAccess } from '../target/node.js';
import { TargetDestination } from '../target/writer.js';
import type { Page } from '../transfer/interfaces.js';
import { Copier } from '../transfer/redis/copier.js';
import type { WithWork } from '../transfer/threads/messages.js';
import { sourceWork } from '../transfer/threads/source-work.js';
import type { SourceScan } from '../transfer/threads/source-work.js';
import type { PageWork } from '../transfer/threads/turns.js';
import { PageComparer } from './compare.js';
import { Sides } from './sides.js';

export interface ThreadPlan {
  /** Passes of one attempt have the same, and share the thread's connections to the target. */
  readonly id: string;
  readonly access: Omit<TargetAccess, 'report'>;
  readonly nodes: readonly string[];
  readonly sources: readonly SourceGroup[];
  readonly databases: Pick<Databases, 'only' | 'renumberedTo'>;
  readonly mayEvict: boolean;
  readonly isRerun: boolean;
  readonly patterns: readonly string[];
  /** Of the one source, or of some masters of the target. */
  readonly scan: SourceScan | { readonly masters: readonly string[] };
}

const targets = new Map<string, { readonly opening: Promise<TargetClient>; users: number }>();

export const withWork: WithWork<ThreadPlan> = async (context, plan, use) => {
  const { id, access, nodes, sources, scan } = plan;
  const shared = targets.get(id) ?? {
    opening: TargetClient.open({ ...access, report: context.report }, nodes),
    users: 0,
  };
  targets.set(id, shared);
  shared.users++;
  let target: TargetClient | undefined;
  try {
    target = await shared.opening;
    const databases = new Databases(plan.databases.only, plan.databases.renumberedTo);
    await Sides.use(
      context,
      { sources, target, databases, filter: new KeyFilter(plan.patterns), isRerun: plan.isRerun },
      async (sides) =>
        use('masters' in scan ? extrasWork(sides, scan.masters) : await groupWork(sides, scan, plan.mayEvict)),
    );
  } finally {
    if (--shared.users === 0 && targets.delete(id)) target?.close();
  }
};

async function groupWork(sides: Sides, scan: SourceScan, mayEvict: boolean): Promise<PageWork> {
  const { target, databases } = sides;
  const group = sides.sources[0] as SourceGroup;
  const masters = await target.masters();
  await allEnded(scan.databases.flatMap((each) => masters.map((node) => node.writer(databases.onTarget(each)))));
  const source = sides.server(group);
  const copier = new Copier(
    source,
    new TargetDestination(target, databases, mayEvict, new LedgerEviction(false), true),
  );
  const pages = new PageComparer(sides);
  return {
    ...sourceWork(source, scan),
    // Only the engine knows which group's stray is to be copied.
    takes: (key) => sides.ownerOf(key) === group,
    copy: (page) => (mayEvict || target.room.canBeShared ? copier.copy(page, false) : undefined),
    compare: async (page) => (await pages.compare(group, page)).map(({ key }) => key),
    // And only the engine knows whether a cache may have evicted the claim.
    mayBeWrong: (error) => hasCode(error, 'key-conflict'),
  };
}

function extrasWork(sides: Sides, masters: readonly string[]): PageWork {
  return {
    roundTripMs: Math.max(...sides.sources.map((source) => sides.server(source).roundTripMs)),
    scan: () => sides.scanTarget(undefined, masters),
    compare: async ({ database, keys }: Page) =>
      (await allEnded(sides.byOwner(database, keys).map((batch) => sides.absent(batch)))).flat(),
  };
}
