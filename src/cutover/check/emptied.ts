/** Whether a group has lost its keys since an earlier run copied them. A new run would delete the last copies. */
import type { CutoverFinding } from '../../model/cutover-report.js';
import { counted, formatNumber } from '../../model/quantities.js';
import type { Sides } from '../sides.js';
import { EMPTIED_HINT } from '../sources.js';
import type { SourceGroup } from '../sources.js';
import { findFollowed } from '../target/generations.js';
import { KeyCount, problem } from './findings.js';

interface Tally {
  readonly source: SourceGroup | undefined;
  readonly database: number;
  copies: number;
  readonly lacking: KeyCount;
}

export class EmptiedSources {
  private readonly tallies = new Map<string, Tally>();

  private constructor(
    private readonly sides: Sides,
    /** What these lack, clients have deleted. */
    private readonly followed: readonly (SourceGroup | undefined)[],
  ) {}

  static async start(sides: Sides): Promise<EmptiedSources> {
    return new EmptiedSources(sides, await findFollowed(sides));
  }

  async addCopies(database: number, copies: readonly Buffer[]): Promise<void> {
    for (const batch of this.sides.byOwner(database, copies)) {
      const { source, keys } = batch;
      if (this.followed.includes(source)) continue;
      const name = `${source?.group}/${database}`;
      const tally = this.tallies.get(name) ?? { source, database, copies: 0, lacking: new KeyCount() };
      this.tallies.set(name, tally);
      tally.copies += keys.length;
      tally.lacking.add(await this.sides.absent(batch));
    }
  }

  get findings(): CutoverFinding[] {
    const emptied = [...this.tallies.values()].filter(({ copies, lacking }) => lacking.count > copies / 2);
    return emptied.map(({ source, database, copies, lacking }) => {
      const keys = `${formatNumber(lacking.count)} of the ${counted(copies, 'key')} copied from database ${database}`;
      const loss = source ? `${source.master} was restarted, flushed or replaced, and lacks` : 'no group owns';
      return problem('source-emptied', `${loss} ${keys}; the target still has the copies`, EMPTIED_HINT, lacking);
    });
  }
}
