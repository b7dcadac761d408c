/** Clients that act only when told to, and leave the same number of keys, so that every move has the same effects. */
import { expect } from 'vitest';
import { keyInSlot, TRAFFIC_PREFIX, type Proxy } from '../support/index.js';

export const DATABASES = [0, 3];

export class Clients {
  /** How many rounds each slot has had, from which every value follows. */
  private readonly rounds = new Map<number, number>();

  constructor(private readonly proxies: readonly Proxy[]) {}

  /** In each database: counts, appends, deletes a key and creates a new one, through both proxies. */
  async write(slots: readonly number[]): Promise<void> {
    await this.inEach(slots, async (slot, via, key) => {
      const round = (this.rounds.get(slot) ?? 0) + 1;
      const replies = [
        await via(0).incr(key('counter')),
        await via(1).incr(key('counter')),
        await via(round).rpush(key('list'), round),
        await via(round + 1).del(key(`token${(round - 1) % 3}`)),
        await via(round).setnx(key(`token${round % 3}`), round),
      ];
      expect(replies, `writes to slot ${slot}`).toEqual([2 * round - 1, 2 * round, round, +(round > 1), 1]);
    });
    for (const slot of slots) this.rounds.set(slot, (this.rounds.get(slot) ?? 0) + 1);
  }

  /** Both proxies must give what was last acknowledged, and no deleted key. */
  read(slots: readonly number[]): Promise<void> {
    return this.inEach(slots, async (slot, via, key) => {
      const round = this.rounds.get(slot) ?? 0;
      const tokens = [0, 1, 2].map((n) => (n === round % 3 ? `${round}` : null));
      for (const client of [via(0), via(1)]) {
        const replies = [client.llen(key('list')), client.mget(['counter', 'token0', 'token1', 'token2'].map(key))];
        expect(await Promise.all(replies), `keys of slot ${slot}`).toEqual([round, [`${2 * round}`, ...tokens]]);
      }
    });
  }

  private async inEach(
    slots: readonly number[],
    act: (
      slot: number,
      via: (n: number) => ReturnType<Proxy['client']>,
      key: (name: string) => string,
    ) => Promise<void>,
  ): Promise<void> {
    const inDatabase = (slot: number, db: number) =>
      act(
        slot,
        (n) => this.proxies[n % 2]!.client(db),
        (name) => nameIn(slot, name),
      );
    await Promise.all(slots.flatMap((slot) => DATABASES.map((db) => inDatabase(slot, db))));
  }
}

const names = new Map<string, string>();

/** With no hash tag, so that one key's move does not take the others along. */
function nameIn(slot: number, name: string): string {
  const id = `${slot}/${name}`;
  if (!names.has(id)) names.set(id, keyInSlot(slot, `${TRAFFIC_PREFIX}${name}:`));
  return names.get(id)!;
}
