/** What becomes of copies that differ from their source though no write explains it: someone else has changed them. */
import { failed } from '../model/errors.js';
import type { CodisError } from '../model/errors.js';
import { nameOf } from '../model/key-name.js';
import { formatNumber } from '../model/quantities.js';
import { slotOfKey } from '../model/slots.js';
import { allEnded } from '../model/stop.js';
import type { Difference, Source, Transfer } from './interfaces.js';

const MOST_REPAIRS_OF_A_KEY = 3;
const MOST_REMEMBERED_REPAIRS = 100_000;

export class Repairs<S extends Source> {
  private readonly counts = new Map<string, number>();

  constructor(
    private readonly transfer: Transfer<S>,
    private readonly source: S,
  ) {}

  /** Fails unless these copies may be made again. */
  async allow(database: number, differences: readonly Difference[]): Promise<void> {
    const { sink, onRepair } = this.transfer;
    // A flush or an eviction is the better explanation.
    await allEnded([sink.confirmIntact(differences.map(({ key }) => slotOfKey(key))), this.source.confirmIntact()]);
    if (this.counts.size > MOST_REMEMBERED_REPAIRS) this.counts.clear();
    for (const difference of differences) {
      const name = difference.key.toString('latin1');
      const repairs = (this.counts.get(name) ?? 0) + 1;
      if (onRepair === undefined || repairs > MOST_REPAIRS_OF_A_KEY) {
        throw this.differs(database, difference, differences.length - 1);
      }
      this.counts.set(name, repairs);
      onRepair(difference.key);
    }
  }

  private differs(database: number, { key, kind }: Difference, others: number): CodisError {
    const what = `key ${nameOf(key)} in database ${database}`;
    const cause = {
      missing: `lacks ${what}`,
      evicted: `has evicted ${what}`,
      extra: `has a stray ${what}`,
      type: `has another type for ${what}`,
      value: `has another value for ${what}`,
      ttl: `has another TTL for ${what}`,
    }[kind];
    const more = others > 0 ? `, and differs in at least ${formatNumber(others)} more` : '';
    const sides = `the copy differs from ${this.source.name}, and no write explains it`;
    return failed('copy-differs', `${sides}: ${this.transfer.sink.name} ${cause}${more}`, {
      hint: 'the source still serves these slots and has all their keys; stop whatever changes keys on the target',
    });
  }
}
