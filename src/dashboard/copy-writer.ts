/**
 * The metadata of a copy beside a dashboard. The journal goes to the coordinator, and a slot's new owner to the
 * dashboard. Others can use the dashboard meanwhile, so it is read again before each step that relies on it: from the
 * coordinator, where a dashboard stores a change before it pushes it, and which answers while the dashboard is busy.
 */
import { setTimeout } from 'node:timers/promises';
import { isDeepStrictEqual } from 'node:util';
import { describeSlots } from '../model/change.js';
import { failed, hasCode, messageOf } from '../model/errors.js';
import type { CodisError } from '../model/errors.js';
import { servingGroup } from '../model/routes.js';
import { allEnded } from '../model/stop.js';
import { findGroup, slotOf, withSlots } from '../model/topology.js';
import type { Slot, Topology } from '../model/topology.js';
import { SLOTS_PER_ASSIGNMENT } from '../plan/dashboard-waves.js';
import { existing } from '../product/cluster.js';
import type { LiveWriter, Store, Writer } from '../zk-store/store.js';
import type { DashboardContext } from './context.js';

const RETRY_MS = 100;

/** By then a write that a dashboard sent to the coordinator just before it died has been applied. */
const LAST_WRITE_MS = 300;
const MAX_REFUSALS = 3;

/** Several times what a dashboard takes to store a slot. */
const SLOT_ALLOWANCE_MS = 10;

export class DashboardWriter implements LiveWriter {
  readonly hasTransactions = false;
  readonly slotsPerSwitch = SLOTS_PER_ASSIGNMENT;
  /** Slots with an assignment that is, or may be, in flight. Their old route must not be pushed. */
  readonly slotsInDoubt = new Set<number>();
  /** By slot, the owner that only this run may change. */
  private readonly owners: number[];
  private stored: Topology;
  private reads = 0;
  /** The sequence number of the read behind each slot and the rest, so that a slow read never replaces a later one. */
  private readonly readOf = { slots: new Map<number, number>(), rest: 0 };

  private constructor(
    private readonly context: DashboardContext,
    private readonly store: Store,
    private readonly journal: Writer,
    private readonly atStart: Topology,
  ) {
    this.stored = atStart;
    this.owners = atStart.slots.map((slot) => slot.group_id);
  }

  static async open(context: DashboardContext, store: Store, journal: Writer): Promise<DashboardWriter> {
    const { product } = journal.topology;
    // The dashboard answers only once any assignment that an earlier run left in flight has ended.
    await context.api.ping();
    return new DashboardWriter(context, store, journal, existing(await store.load(product), product));
  }

  get topology(): Topology {
    return { ...this.stored, journal: this.journal.topology.journal };
  }

  async update(edit: (topology: Topology) => Topology): Promise<void> {
    const before = this.topology;
    const changed = edit(before).slots.filter((slot, id) => slot !== before.slots[id]);
    const moved = changed.filter((slot) => !isDeepStrictEqual(slot, before.slots[slot.id]));
    // To queue a slot, or to take one out of the queue, is no part of a copy.
    const queued = moved.filter((slot) => servingGroup(slot) === slotOf(before, slot.id).group_id);
    if (queued.length > 0) throw this.changedByOthers(`queued ${describeSlots(queued.map(({ id }) => id))}`);
    // The owners come first: a slot that the journal has forgotten must have arrived.
    if (moved.length > 0)
      await this.assign(moved.map((slot) => ({ id: slot.id, group_id: servingGroup(slot), action: {} })));
    if (isDeepStrictEqual(edit(this.topology).journal, this.topology.journal)) return;
    await this.journal.update((topology) => ({
      ...topology,
      journal: edit({ ...this.stored, journal: topology.journal }).journal,
    }));
  }

  /** Only the dashboard writes slots, and `open` has waited for it. */
  rewriteSlots(): Promise<void> {
    return Promise.resolve();
  }

  /** If the dashboard has died, this run may still repair the routes, until another run takes the product's lock. */
  async confirmLock(): Promise<void> {
    const reading = this.store.readLock(this.stored.product);
    await allEnded<unknown>([this.journal.confirmLock(), reading]);
    if ((await reading)?.kind !== 'codis-admin') return;
    throw failed(
      'metadata-changed',
      `dashboard ${this.address} has stopped, and another run has taken the product over`,
    );
  }

  /** Fails unless the dashboard answers, and still holds the product's lock. */
  async confirmDashboard(): Promise<void> {
    const { api } = this.context;
    const reading = this.store.readLock(this.stored.product);
    await allEnded<unknown>([api.ping(), reading]);
    if ((await reading)?.token !== api.model.token) throw this.changedByOthers("taken the product's lock");
  }

  async confirmSlots(wanted: readonly number[]): Promise<void> {
    const asked = new Set(wanted);
    const copies = this.topology.journal.copies.filter(({ slots }) => slots.some((slot) => asked.has(slot)));
    const slots = copies.flatMap((copy) => copy.slots.filter((slot) => asked.has(slot)));
    if (slots.length === 0) return;
    const inDoubt = slots.filter((slot) => this.slotsInDoubt.has(slot));
    if (inDoubt.length > 0) throw unconfirmed(`dashboard ${this.address} may yet switch ${describeSlots(inDoubt)}`);
    await this.read(slots);
    const group = this.changedGroup(copies.flatMap(({ source, target }) => [source, target]));
    if (group !== undefined) throw this.changedByOthers(`changed the servers of group ${group}`);
    const isTaken = (id: number): boolean =>
      slotOf(this.stored, id).action.state !== undefined || slotOf(this.stored, id).group_id !== this.owners[id];
    if (!slots.some(isTaken)) return;
    // Read every slot that is being copied, so that the copies of those not taken can be dropped.
    const journalled = copies.flatMap((copy) => copy.slots);
    await this.read(journalled);
    throw this.changedByOthers(`queued or assigned ${describeSlots(journalled.filter(isTaken))}`);
  }

  async haveGroupsChanged(groups: readonly number[]): Promise<boolean> {
    await this.read([]);
    return this.changedGroup(groups) !== undefined;
  }

  /** Reads these slots again, and all the groups, proxies and sentinels. */
  async read(slots: readonly number[]): Promise<void> {
    const { readOf } = this;
    const { product } = this.stored;
    const number = ++this.reads;
    const found = existing(await this.store.load(product, slots), product);
    const [corrupt] = found.corrupt;
    if (corrupt !== undefined) throw failed('corrupt-node', `${corrupt.path} is corrupt: ${corrupt.reason}`);
    const newer = slots.filter((slot) => number > (readOf.slots.get(slot) ?? 0));
    for (const slot of newer) readOf.slots.set(slot, number);
    const rest = number > readOf.rest ? found : this.stored;
    readOf.rest = Math.max(readOf.rest, number);
    this.stored = { ...rest, slots: withSlots(this.stored, newer, ({ id }) => slotOf(found, id)).slots };
  }

  /**
   * The dashboard stores the slots one by one and then pushes them, which unlocks them. Only what is read back counts.
   * An unanswered call may still be applied, so after one there is no rollback, unless the dashboard is dead.
   */
  private async assign(records: readonly Slot[]): Promise<void> {
    const { api, settings } = this.context;
    const deadline = performance.now() + api.withLongTimeout.peer.timeoutMs;
    let [left, mayYetApply, refusals] = [records, false, 0];
    for (;;) {
      const slots = left.map(({ id }) => id);
      // An assignment would overwrite any action. An earlier call of ours may be storing these just now.
      await allEnded([mayYetApply ? this.refuseQueued(slots) : this.confirmSlots(slots), this.confirmLock()]);
      for (const slot of slots) this.slotsInDoubt.add(slot);
      const call = api.within(settings.timeoutMs + SLOT_ALLOWANCE_MS * left.length).put('slots/assign', [], left);
      const error: unknown = await call.then(
        () => undefined,
        (cause: unknown) => cause,
      );
      const isDead = messageOf(error).includes('ECONNREFUSED');
      if (isDead && mayYetApply) await this.awaitLastWrite(slots);
      mayYetApply = !isDead && (mayYetApply || hasCode(error, 'dashboard-unreachable'));

      await this.read(slots);
      const isStored = ({ id, group_id }: Slot): boolean => slotOf(this.stored, id).group_id === group_id;
      for (const { id, group_id } of left.filter(isStored)) this.owners[id] = group_id;
      for (const record of left) if (!mayYetApply || isStored(record)) this.slotsInDoubt.delete(record.id);
      left = left.filter((record) => !isStored(record));
      if (left.length === 0) return;

      const cause = error === undefined ? `dashboard ${this.address} accepted the call` : messageOf(error);
      const unstored = describeSlots(left.map(({ id }) => id));
      if (!mayYetApply && (isDead || ++refusals === MAX_REFUSALS)) {
        throw unconfirmed(`${cause}; it has not stored the new owner of ${unstored}`);
      }
      if (mayYetApply && performance.now() > deadline) {
        throw unconfirmed(`${cause}; it may yet switch ${unstored}, so their clients wait until the move is resumed`);
      }
      await setTimeout(RETRY_MS);
    }
  }

  private async awaitLastWrite(slots: readonly number[]): Promise<void> {
    const owners = async (): Promise<string> => {
      await this.read(slots);
      return slots.map((slot) => slotOf(this.stored, slot).group_id).join();
    };
    for (let before = '', now = await owners(); now !== before; [before, now] = [now, await owners()]) {
      await setTimeout(LAST_WRITE_MS);
    }
  }

  private async refuseQueued(slots: readonly number[]): Promise<void> {
    await this.read(slots);
    const queued = slots.filter((slot) => slotOf(this.stored, slot).action.state !== undefined);
    if (queued.length > 0) throw this.changedByOthers(`queued ${describeSlots(queued)}`);
  }

  private changedGroup(groups: readonly number[]): number | undefined {
    const reliedOn = (topology: Topology, id: number): unknown => {
      const group = findGroup(topology, id);
      return [group?.promoting.state, group?.servers.map(({ server }) => server)];
    };
    return groups.find((id) => !isDeepStrictEqual(reliedOn(this.atStart, id), reliedOn(this.stored, id)));
  }

  private changedByOthers(what: string): CodisError {
    return failed('concurrent-change', `someone else has ${what} through the dashboard during the copy`, {
      hint: 'codis-admin status',
    });
  }

  private get address(): string {
    return this.context.api.peer.address;
  }
}

function unconfirmed(message: string): CodisError {
  return failed('switch-unconfirmed', message, {
    hint: 'see to the dashboard; or, to go on without it, stop it and run codis-admin lock remove',
  });
}
