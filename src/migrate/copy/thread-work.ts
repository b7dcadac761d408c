/** What a worker thread does for a move: the copy and the comparison. The switch and the purge are never its job. */
import type { Context } from '../../clients/context.js';
import { isReplyError } from '../../clients/redis.js';
import { readInfo } from '../../clients/server-info.js';
import { slotOfKey } from '../../model/slots.js';
import { allEnded } from '../../model/stop.js';
import { Meter } from '../../run/meter.js';
import type { Page } from '../../transfer/interfaces.js';
import { Copier, mergeResults } from '../../transfer/redis/copier.js';
import { ServerKeyspace } from '../../transfer/redis/server-keyspace.js';
import { ServerSource } from '../../transfer/redis/server-source.js';
import { readTraits } from '../../transfer/redis/server-traits.js';
import type { WithWork } from '../../transfer/threads/messages.js';
import { sourceWork } from '../../transfer/threads/source-work.js';
import type { SourceScan } from '../../transfer/threads/source-work.js';
import { confirmIsMaster, MOVER_NAME } from '../connections.js';
import { MemoryGuard } from '../memory-guard.js';
import { MasterDestination } from './destination.js';

interface TargetPlan {
  readonly address: string;
  readonly slots: readonly number[];
  readonly isReturnTrip: boolean;
}

export interface ThreadPlan {
  readonly source: string;
  readonly targets: readonly TargetPlan[];
  readonly allowEviction: boolean | undefined;
  readonly scan: SourceScan;
}

/** Its connections are the context's, which closes them. */
export const withWork: WithWork<ThreadPlan> = async (context, plan, use) => {
  const destinations = await allEnded(plan.targets.map((target) => openTarget(context, plan, target)));
  const source: ServerSource = await ServerSource.open(context, {
    ...{ address: plan.source, slots: plan.scan.slots },
    sinkRoundTripMs: Math.max(...destinations.map((destination) => destination.traitsFor().roundTripMs)),
    confirmMaster: () => confirmIsMaster(source.reader.source),
  });
  const members = destinations.map((destination, index) => ({
    slots: new Set(plan.targets[index]?.slots),
    copier: new Copier(source, destination),
    keyspace: new ServerKeyspace(destination.connection),
  }));
  const onEach = <T>(page: Page, work: (member: (typeof members)[number], share: Page) => Promise<T>): Promise<T[]> =>
    allEnded(
      members.flatMap((member) => {
        const keys = members.length === 1 ? page.keys : page.keys.filter((key) => member.slots.has(slotOfKey(key)));
        return keys.length === 0 ? [] : [work(member, { ...page, keys })];
      }),
    );
  await use({
    ...sourceWork(source, plan.scan),
    copy: async (page) => mergeResults(await onEach(page, ({ copier }, share) => copier.copy(share, false))),
    async compare(page) {
      const found = await onEach(page, ({ keyspace }, share) => source.compareWith(keyspace, share));
      return found.flat().map(({ key }) => key);
    },
  });
};

async function openTarget(
  { remotes, report }: Context,
  { allowEviction }: ThreadPlan,
  { address, isReturnTrip }: TargetPlan,
): Promise<MasterDestination> {
  const connection = await remotes.connect(address);
  // By this name a later run finds the connection, and cuts it.
  await connection.call(['CLIENT', 'SETNAME', MOVER_NAME]).catch((error: unknown) => {
    if (!isReplyError(error, /unknown command/i)) throw error;
  });
  const [info, traits] = await Promise.all([readInfo(connection), readTraits(connection)]);
  // The engine's own guard counts the evictions for the report.
  const memory = new MemoryGuard(
    connection,
    info,
    { pacing: { allowEviction }, meter: new Meter(report) },
    isReturnTrip,
  );
  return new DestinationWithoutPermit(connection, memory, { info, traits });
}

/** Only a copy in parts deletes, and that is left to the engine. */
class DestinationWithoutPermit extends MasterDestination {
  deleteKeys(): Promise<void> {
    return Promise.reject(new Error('a worker thread has no permit to delete'));
  }

  deleteMembers(): Promise<void> {
    return this.deleteKeys();
  }
}
