/** Works off the queue of slots, one at a time, through the states of a real dashboard. */
import { setTimeout as sleep } from 'node:timers/promises';

export class Mover {
  state = { interval: 0, disabled: false, progress: { status: '' }, executor: 0 };

  constructor(cluster, exclusive) {
    Object.assign(this, { cluster, store: cluster.store, exclusive });
  }

  async run() {
    for (;;) {
      try {
        const slot = await this.exclusive(() => this.#start());
        if (slot === undefined) await sleep(100);
        else if (await this.#moveKeys(slot)) await this.exclusive(() => this.#finish(slot));
        else await sleep(100);
      } catch {
        await sleep(1000);
      }
    }
  }

  #inState(slot, state) {
    return { ...slot, action: { ...slot.action, state } };
  }

  async #start() {
    const queue = this.store.slots.filter(({ action }) => action.state).sort((a, b) => a.action.index - b.action.index);
    const slot = queue.find(({ action }) => action.state !== 'pending') ?? (this.state.disabled ? undefined : queue[0]);
    if (slot === undefined || ['migrating', 'finished'].includes(slot.action.state)) return slot;
    if (slot.action.state !== 'prepared') {
      this.store.saveSlot(this.#inState(slot, 'preparing'));
      await this.cluster.push([this.#inState(slot, 'prepared')]).catch(async (error) => {
        await this.cluster.push([this.#inState(slot, 'preparing')]);
        throw error;
      });
      this.store.saveSlot(this.#inState(slot, 'prepared'));
    }
    await this.cluster.push([this.#inState(slot, 'migrating')]);
    this.store.saveSlot(this.#inState(slot, 'migrating'));
    return this.store.slots[slot.id];
  }

  /** False if it was disabled before the slot was empty. */
  async #moveKeys({ id, group_id, action }) {
    const source = this.cluster.master(group_id);
    if (source === undefined || action.state === 'finished') return true;
    const target = [...this.cluster.master(action.target_id).split(':'), 5000];
    const batch = this.cluster.semiAsync
      ? ['SLOTSMGRTTAGSLOT-ASYNC', ...target, 200, 2 ** 25, id, 500]
      : ['SLOTSMGRTTAGSLOT', ...target, id];
    this.state.executor++;
    try {
      const keyspace = await this.cluster.callServer(source, ['INFO', 'keyspace']);
      for (const [, db] of keyspace.matchAll(/^db(\d+):/gm)) {
        for (let left = 1; left > 0; await sleep(this.state.interval / 1000)) {
          if (this.state.disabled) return false;
          [, left] = await this.cluster.callServer(source, ['SELECT', db], batch);
          this.state.progress.status = `[OK] Slot[${id}]@DB[${db}]=${left}`;
        }
      }
      this.state.progress.status = '';
      return true;
    } catch (error) {
      this.state.progress.status = `[ERROR] Slot[${id}]: ${error.message}`;
      throw error;
    } finally {
      this.state.executor--;
    }
  }

  async #finish(slot) {
    this.store.saveSlot(this.#inState(slot, 'finished'));
    await this.cluster.push([this.store.slots[slot.id]]);
    this.store.saveSlot({ id: slot.id, group_id: slot.action.target_id, action: {} });
  }
}
