/** Deletes the keys that a move leaves on the side that does not serve a slot. */
import type { RedisConnection } from '../../clients/redis.js';
import { permitDeletion } from '../../deletion/guard.js';
import type { DeletionPermit } from '../../deletion/guard.js';
import { deleteOwnKey } from '../../deletion/own-keys.js';
import { afterMoves, slotsOfMoves } from '../../model/moves.js';
import { allEnded, throwIfStopped } from '../../model/stop.js';
import { withJournal } from '../../model/topology.js';
import type { Move, Topology } from '../../model/topology.js';
import { refuseFailovers } from '../../routing/failovers.js';
import type { WriteContext } from '../../routing/write-context.js';
import { systemClock } from '../../transfer/clock.js';
import type { Leftovers, PurgeScope } from '../../transfer/interfaces.js';
import { purge, refuseLastCopies } from '../../transfer/purge.js';
import type { PurgeContext } from '../../transfer/purge.js';
import { ServerKeyspace } from '../../transfer/redis/server-keyspace.js';
import { confirmIsMaster, withMoveConnections, withMoverConnection } from '../connections.js';
import type { MoveConnections } from '../connections.js';
import { endLateTransfers } from '../late-transfers.js';
import {
  handedOverSlots,
  journalledSlots,
  switchedSlots,
  withHandedOver,
  withoutHandedOver,
  withReturnCopy,
} from './journal.js';
import { groupByReceipt, refuseLossOfPartlyPurged, sourceAsKeeper, targetAsKeeper } from './keepers.js';
import { receiptKey } from './receipt.js';
import type { ReceiptData } from './receipt.js';

/** Deletes the target's copies of slots that have not switched. `issued` is this run's receipt; `isLast` ends the move. */
export async function dropCopies(
  context: WriteContext,
  move: Move,
  { issued, isLast }: { readonly issued?: ReceiptData; readonly isLast?: boolean } = {},
): Promise<void> {
  // The source comes first: an older release's MIGRATE, still queued there, would land after the copies were dropped.
  await withMoverConnection(context, move.source, (source) =>
    withMoverConnection(context, move.target, async (target) => {
      if ((await context.remotes.inspect(source.address)).flavour === 'stock') {
        await endLateTransfers(context, target, {
          kind: 'migrate',
          waitedMs: context.settings.timeoutMs,
          canWait: true,
        });
      }
      const { topology } = context.writer;
      for (const part of await groupByReceipt(topology, move, target, issued)) {
        const keeper = sourceAsKeeper(topology, part, { source, target }, issued);
        const permit = await permitDeletion(context, { server: target, slots: part.slots, grounds: 'copies' });
        // These keys have not moved, so they are no progress.
        const { meter, signal } = context;
        const throttle = { ...pacedBy(meter), pacePurged: meter.paceMembers.bind(meter) };
        await purge(
          { clock: systemClock, throttle, signal },
          { leftovers: leftoversOn(target, permit), keepers: [keeper] },
        );
      }
      if (isLast) await removeReceiptIfDone(context, move, target);
    }),
  );
}

/** A purge by the pass that switched the slots, whose feed is still on. */
export interface FollowedPurge {
  /** Slots whose late writes it knows by key, and leaves alone. */
  readonly disputed: readonly number[];
  purge(scope: PurgeScope, permit: DeletionPermit): Promise<void>;
}

/** Deletes the source's leftovers of slots that have switched, in one scan for all targets, and ends their moves. */
export async function purgeSource(
  context: WriteContext,
  connections: readonly MoveConnections[],
  thenReturn: boolean,
  followed?: FollowedPurge,
): Promise<void> {
  const { writer, router, pacing } = context;
  const { source } = connections[0] as MoveConnections;
  const moves = connections.map(({ move }) => move);
  const slots = slotsOfMoves(moves);
  context.meter.enter('clean');
  // The leftovers go only when every proxy is known to have left them.
  const permitting = permitDeletion(context, { server: source, slots, grounds: 'handed-over' });
  await allEnded<unknown>([router.verify(slots), confirmSource(context, connections), permitting]);
  const keepers = connections.map((each) =>
    targetAsKeeper(writer.topology, each.move, each, pacing, followed?.disputed),
  );
  const permit = await permitting;
  const scope = { leftovers: journallingHandover(context, moves, leftoversOn(source, permit)), keepers };
  const purging = { clock: systemClock, throttle: context.meter, signal: context.signal };
  for (const each of connections) await refuseLossOfPartlyPurged(context, each, () => refuseLastCopies(purging, scope));
  await (followed === undefined ? purge(purging, scope) : followed.purge(scope, permit));
  // A replica that took the source's place meanwhile would still have leftovers.
  await confirmSource(context, connections);
  await allEnded(connections.map(({ move, target }) => removeReceiptIfDone(context, move, target)));
  const owned = (topology: Topology): Topology => afterMoves(topology, moves);
  // The owner is stored before the journal entry is removed, or the slots would look as if they had never moved.
  await writer.update((topology) => withJournal(owned(topology), topology.journal));
  await router.push(slots);
  await writer.update((topology) =>
    thenReturn
      ? moves.reduce(withReturnCopy, moves.reduce(withoutHandedOver, topology))
      : owned(moves.reduce(withPurged, topology)),
  );
}

/**
 * Purges first the switched slots that the receipt does not prove intact, so a target that has lost keys gets no more.
 */
export async function purgeUnprovenSlots(context: WriteContext, move: Move): Promise<void> {
  const { topology } = context.writer;
  const slots = switchedSlots(topology, { ...move, slots: journalledSlots(topology, move) });
  if (slots.length === 0) return;
  const switched = { ...move, slots };
  await withMoveConnections(context, [switched], async (connections) => {
    const { level } = await targetAsKeeper(
      topology,
      switched,
      connections[0] as MoveConnections,
      context.pacing,
    ).trust();
    if (level !== 'proven') await purgeSource(context, connections, false);
  });
}

/**
 * A purge calls `confirmUnused` after its checks and before its first deletion. From then on the target may have the only
 * copy of a key, which a run that comes after a kill must know.
 */
function journallingHandover({ writer }: WriteContext, moves: readonly Move[], leftovers: Leftovers): Leftovers {
  let stored: Promise<unknown> | undefined;
  return {
    ...leftovers,
    async confirmUnused() {
      await (stored ??= writer.update((topology) => moves.reduce(withPurged, topology)));
      await leftovers.confirmUnused();
    },
  };
}

function withPurged(topology: Topology, move: Move): Topology {
  return withHandedOver(topology, move, [...handedOverSlots(topology, move), ...move.slots]);
}

function pacedBy(meter: WriteContext['meter']): Omit<PurgeContext['throttle'], 'pacePurged'> {
  return { checkpoint: (signal) => meter.checkpoint(signal), batchSize: (most) => meter.batchSize(most) };
}

async function confirmSource(
  { remotes, writer }: WriteContext,
  [connections]: readonly MoveConnections[],
): Promise<void> {
  const { move, source } = connections as MoveConnections;
  await allEnded<unknown>([refuseFailovers(remotes, writer.topology, [move.source]), confirmIsMaster(source)]);
}

/** Before the journal forgets the slots, since nothing would remove the receipt after that. */
async function removeReceiptIfDone({ writer }: WriteContext, move: Move, target: RedisConnection): Promise<void> {
  const { topology } = writer;
  if (!journalledSlots(topology, move).every((slot) => move.slots.includes(slot))) return;
  // First, or a run that came after a kill would take the missing receipt for a loss.
  if (handedOverSlots(topology, move).length > 0) await writer.update((stored) => withHandedOver(stored, move, []));
  await deleteOwnKey(target, receiptKey(writer.topology.product, move));
}

/** A permit that has just been given needs no renewal. */
const FRESH_PERMIT_MS = 100;

/** Those keys, as the engine's purge sees them. Without a permit they can only be read. */
export function leftoversOn(server: RedisConnection, permit?: DeletionPermit): Leftovers {
  const keyspace = new ServerKeyspace(server);
  const givenAt = performance.now();
  const required = (): DeletionPermit => {
    if (permit === undefined) throw new RangeError('no key is deleted without a permit');
    return permit;
  };
  return {
    name: server.address,
    scan: (slots) => keyspace.scan(slots),
    absent: (page) => keyspace.absent(page),
    digest: async (page) => (await keyspace.digest(page)).digests,
    removeIfEqual: ({ database, keys }, digests) => required().deleteIfEqual(database, keys, digests),
    async confirmUnused() {
      if (performance.now() - givenAt > FRESH_PERMIT_MS) await required().renew();
    },
    // Only a codis-server's scan can skip keys, and its counts take no scan.
    async hasKeysLeft(slots) {
      for (const database of await keyspace.databases()) {
        const counts = await keyspace.countSlots(database);
        if (slots.some((slot) => counts?.has(slot))) return true;
      }
      return false;
    },
  };
}

/** For a read-only check outside a run. */
export function unthrottled(signal: AbortSignal): PurgeContext {
  const stopIfAsked = (): Promise<void> => Promise.resolve().then(() => throwIfStopped(signal));
  const throttle = { pacePurged: stopIfAsked, checkpoint: stopIfAsked, batchSize: (most: number) => most };
  return { clock: systemClock, throttle, signal };
}
