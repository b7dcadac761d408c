/**
 * Moves slots with the engine of transfer/engine.ts:
 * 1. Copy and compare while the source serves: sink.ts.
 * 2. Lock a wave, copy its last keys and store `finished`: switch.ts.
 * 3. Delete the source's keys and store the new owner: purge.ts.
 * Before `finished` the source is a slot's source of truth, and any doubt drops the target's copies and starts over.
 * From `finished` on the target is.
 */
import { describeSlots } from '../../model/change.js';
import type { ErrorCode } from '../../model/error-codes.js';
import { failed, hasCode, messageOf } from '../../model/errors.js';
import { slotsOfMoves } from '../../model/moves.js';
import { counted, sum } from '../../model/quantities.js';
import { ALL_SLOTS } from '../../model/slots.js';
import { allEnded } from '../../model/stop.js';
import { requireMaster, slotOf, slotsOwnedBy } from '../../model/topology.js';
import type { Move } from '../../model/topology.js';
import { refuseFailovers } from '../../routing/failovers.js';
import type { WriteContext } from '../../routing/write-context.js';
import { Meter } from '../../run/meter.js';
import { systemClock } from '../../transfer/clock.js';
import { runTransfer } from '../../transfer/engine.js';
import { ServerSource } from '../../transfer/redis/server-source.js';
import { confirmIsMaster, withMoveConnections } from '../connections.js';
import type { MoveConnections } from '../connections.js';
import type { Job } from '../mover.js';
import { multiKeyCommandsSeen } from '../waves.js';
import { CrossSlotWrites, StrayCopies } from './cross-slot.js';
import { journalledSlots, switchedSlots, unswitchedSlots } from './journal.js';
import { refuseLossOfPurged } from './keepers.js';
import { forgetMovedByDashboard } from './moved-by-others.js';
import { dropCopies, purgeSource, purgeUnprovenSlots } from './purge.js';
import type { ReceiptData } from './receipt.js';
import { GroupSink, TargetMaster } from './sink.js';
import { WaveSwitch } from './switch.js';
import { MoveThreads } from './threads.js';
import { WaveCache } from './wave-cache.js';

const MAX_FAILED_PASSES = 3;
/** Failures after which both servers are sound, so the copies on the target can be dropped. */
const CLEAN_STOP_CODES: readonly ErrorCode[] = [
  'interrupted',
  'move-stalled',
  'target-full',
  'key-too-large',
  'key-unsupported',
  'cross-slot',
  'concurrent-change',
  'dashboard-unreachable',
  'dashboard-error',
];

/** The jobs must be journalled, and have one source. Two may have the same target. */
export async function moveByCopy(context: WriteContext, given: readonly Job[]): Promise<void> {
  const move = new CopyMove(context, mergedByTarget(given), sum(given.map(({ keys }) => keys)));
  await move.run().catch(async (error: unknown) => {
    // Another run may have taken over while this one was frozen. Our last push is stale then, and only a recovery ends it.
    if (!hasCode(error, 'interrupted')) {
      await context.writer.confirmLock().catch((loss: unknown) => {
        if (hasCode(loss, 'coordinator-lost')) throw loss;
      });
    }
    if (hasCode(error, ...CLEAN_STOP_CODES)) await move.dropCopiesOnCodisServers();
    throw error;
  });
}

class CopyMove {
  /** By group, each target's receipt as last written. */
  private readonly receipts = new Map<number, ReceiptData>();
  private readonly crossSlot: CrossSlotWrites;
  private readonly owned: ReadonlySet<number>;
  private readonly isWholeGroup: boolean;
  private strays: StrayCopies | undefined;
  private failures = 0;

  constructor(
    private readonly context: WriteContext,
    private readonly jobs: readonly Job[],
    /** The keys that the progress expects of this source. */
    private expectedKeys: number | undefined,
  ) {
    const { topology } = context.writer;
    const { source } = jobs[0] as Job;
    const moving = new Set(slotsOfMoves(jobs));
    this.owned = new Set([...slotsOwnedBy(topology, source), ...moving]);
    this.isWholeGroup = jobs.length === 1 && this.owned.size === moving.size;
    this.crossSlot = new CrossSlotWrites(requireMaster(topology, source), this.owned, moving);
  }

  async run(): Promise<void> {
    const { context, jobs } = this;
    const { writer, meter } = context;
    meter.expectPhases(['copy', 'verify', 'move', 'clean']);
    meter.enter('copy');
    meter.addSlots(sum(jobs.map((job) => switchedSlots(writer.topology, job).length)));
    for (let pass = 1; this.journalled().length > 0; pass++) {
      for (const move of this.journalled().filter(({ started }) => started || pass > 1))
        await this.clearEarlierAttempt(move, pass);
      const moves = this.journalled();
      if (moves.length === 0) break;
      await withMoveConnections(context, moves, (connections) =>
        this.unswitched().length === 0
          ? purgeSource(context, connections, false)
          : this.pass(connections).catch((error) => this.rethrowUnlessRetryable(error)),
      );
    }
    const taken = this.strays?.count ?? 0;
    if (taken === 0) return;
    const { source, target } = jobs[0] as Job;
    context.report.note(
      `copied ${counted(taken, 'key')} of slots that group ${source} did not own to group ${target}, where scripts will look for them`,
    );
  }

  /** If a dashboard later moved these slots onto a codis-server, clients would see the stale copies there. */
  async dropCopiesOnCodisServers(): Promise<void> {
    const { remotes, report, writer } = this.context;
    // The run may have been stopped or paused, so this gets a signal and a meter of its own.
    const context = { ...this.context, signal: new AbortController().signal, meter: new Meter({ progress() {} }) };
    const untouched = this.narrowed(({ source, slots }) =>
      slots.filter(
        (id) => slotOf(writer.topology, id).group_id === source && !slotOf(writer.topology, id).action.state,
      ),
    );
    for (const move of untouched.filter(({ target }) => this.receipts.has(target))) {
      try {
        if ((await remotes.inspect(requireMaster(writer.topology, move.target))).flavour !== 'codis') continue;
        await dropCopies(context, move, { issued: this.receipts.get(move.target) });
      } catch (error) {
        // With the product's lock in other hands, the next attempt drops them.
        if (hasCode(error, 'coordinator-lost')) return;
        report.warn(`group ${move.target} keeps its copies of ${describeSlots(move.slots)}: ${messageOf(error)}`);
      }
    }
  }

  /** Checks for a loss, then drops the copies that an earlier run or pass has left on the target. */
  private async clearEarlierAttempt(move: Job, pass: number): Promise<void> {
    const { context } = this;
    await refuseLossOfPurged(context, move);
    await forgetMovedByDashboard(context, move);
    const unswitched = { ...move, slots: unswitchedSlots(context.writer.topology, move) };
    if (unswitched.slots.length === 0) return;
    await purgeUnprovenSlots(context, unswitched).catch((error: unknown) => {
      // A target that is reset under this very run has a code of its own.
      if (pass === 1 || !hasCode(error, 'last-copy')) throw error;
      throw failed('target-reset', error.message, { hint: error.hint, cause: error });
    });
    await dropCopies(context, unswitched, { issued: this.receipts.get(move.target) });
  }

  /** One run of the engine over all the slots that are left. */
  private async pass(connections: readonly MoveConnections[]): Promise<void> {
    const { context, crossSlot, isWholeGroup } = this;
    const { remotes, writer, meter, signal } = context;
    const { source: connection, move: first } = connections[0] as MoveConnections;
    const [server, proxies] = await Promise.all([
      remotes.inspect(connection.address),
      allEnded(writer.topology.proxies.map((proxy) => remotes.proxy(proxy).stats())),
    ]);
    const hasMultiKeyClients = multiKeyCommandsSeen(proxies).length > 0;
    if (isWholeGroup && (hasMultiKeyClients || crossSlot.hasWrittenStrays) && this.owned.size < ALL_SLOTS.length) {
      this.strays ??= new StrayCopies(
        first,
        ALL_SLOTS.filter((slot) => !this.owned.has(slot)),
        crossSlot,
      );
    }
    const { strays } = this;
    const isOwnCopy = strays && ((key: Buffer): boolean => strays.isCopy(key));
    const targets = await allEnded(connections.map((each) => TargetMaster.open(context, each, isOwnCopy)));
    const listsSlots = server.flavour === 'codis';
    let source: ServerSource | undefined;
    let cache: WaveCache | undefined;
    const threads = new MoveThreads(context, connections, server, this.owned.size);
    try {
      source = await ServerSource.open(context, {
        address: connection.address,
        slots: [...slotsOfMoves(connections.map(({ move }) => move)), ...(strays?.slots ?? [])],
        sinkRoundTripMs: Math.max(...targets.map((target) => target.traitsFor().roundTripMs)),
        feed: { wantsCommands: hasMultiKeyClients, onCrossSlot: (keys) => crossSlot.addCommand(keys) },
        onWrite(write) {
          crossSlot.addWrite(write);
          cache?.addWrite(write);
        },
        scan: (slots) => cache?.scan(slots),
        confirmMaster: () =>
          allEnded<unknown>([refuseFailovers(remotes, writer.topology, [first.source]), confirmIsMaster(connection)]),
      });
      cache = new WaveCache(source);
      const sink = new GroupSink(context, targets, strays, cache, threads);
      const onCounted = (keys: number): void => this.correctEstimate(keys);
      const plan = {
        connections,
        source,
        sink,
        listsSlots,
        isWholeGroup,
        hasMultiKeyClients,
        crossSlot,
        strays,
        cache,
        onCounted,
      };
      await runTransfer({
        ...{
          sources: [source],
          sink,
          switch: new WaveSwitch(context, plan),
          clock: systemClock,
          throttle: meter,
          signal,
        },
        switched: connections.flatMap(({ move }) => switchedSlots(writer.topology, move)),
        stale: strays?.slots,
      });
    } finally {
      for (const target of targets) this.receipts.set(target.connections.move.target, target.receipt.data);
      source?.close();
      threads.close();
    }
  }

  private correctEstimate(keys: number): void {
    if (this.expectedKeys !== undefined) this.context.meter.expectMoreKeys(keys - this.expectedKeys);
    this.expectedKeys = undefined;
  }

  private async rethrowUnlessRetryable(error: unknown): Promise<void> {
    const { remotes, writer, report } = this.context;
    if (hasCode(error, 'strays-found')) return report.note(`${error.message}; starting the copy again`);
    if (!hasCode(error, 'server-unreachable', 'server-flushed', 'feed-broken', 'redis-error')) throw error;
    // Sentinel closes a demoted master's connections, and a copy must not be retried on such a server.
    await refuseFailovers(
      remotes,
      writer.topology,
      this.jobs.flatMap(({ source, target }) => [source, target]),
    );
    if (error.code === 'redis-error' || ++this.failures === MAX_FAILED_PASSES) throw error;
    report.warn(`${error.message}; starting the copy again`);
  }

  private journalled(): Job[] {
    return this.narrowed((move) => {
      const all = new Set(journalledSlots(this.context.writer.topology, move));
      return move.slots.filter((slot) => all.has(slot));
    });
  }

  private unswitched(): Job[] {
    return this.narrowed((move) => unswitchedSlots(this.context.writer.topology, move));
  }

  private narrowed(slotsOf: (move: Move) => number[]): Job[] {
    return this.jobs.map((job) => ({ ...job, slots: slotsOf(job) })).filter(({ slots }) => slots.length > 0);
  }
}

function mergedByTarget(jobs: readonly Job[]): Job[] {
  const merged = new Map<number, Job>();
  for (const job of jobs) {
    const { slots = [], started = false } = merged.get(job.target) ?? {};
    merged.set(job.target, { ...job, slots: [...slots, ...job.slots], started: started || job.started });
  }
  return [...merged.values()];
}
