/** What the target holds before a copy: copies of an earlier run, keys of its own, and keys that would be overwritten. */
import type { Context } from '../clients/context.js';
import type { CutoverFinding } from '../model/cutover.js';
import { counted, formatNumber } from '../model/quantities.js';
import { throwIfStopped } from '../model/stop.js';
import { EMPTIED_HINT } from '../product/sources.js';
import type { SourceGroup } from '../product/sources.js';
import { Ledger } from '../target/ledger.js';
import { systemClock } from '../transfer/clock.js';
import type { Page } from '../transfer/interfaces.js';
import { StepQueue } from '../transfer/step-queue.js';
import type { StepResult } from '../transfer/step-queue.js';
import { KeyCount, problem, warning } from './findings.js';
import { Sides } from './sides.js';
import type { Endpoints, GroupKeys } from './sides.js';

export interface ExistingKeysOptions {
  readonly allowEviction: boolean;
  readonly allowEmptied: boolean;
  /** Takes keys that both sides have, and that no run has claimed. Gives those that are in the way; by default, all. */
  readonly resolveConflicts?: (batch: GroupKeys, ledger: Ledger) => Promise<readonly Buffer[]>;
}

const PAGES_AT_ONCE = 3;

/** Scans every name on the target. `copies` are those of an earlier run. */
export async function checkExistingKeys(
  { signal }: Context,
  sides: Sides,
  { allowEviction, allowEmptied, resolveConflicts }: ExistingKeysOptions,
): Promise<{ findings: CutoverFinding[]; copies: number; foreign: number }> {
  const { target, databases } = sides;
  const [foreign, conflicting] = [new KeyCount(), new KeyCount()];
  let copies = 0;
  const emptied = await EmptiedSources.start(sides);
  const ledgers = new Map<number, Ledger>();
  const look = async ({ database, keys }: Page): Promise<StepResult> => {
    const ledger = ledgers.get(database) ?? new Ledger(target, databases.onTarget(database));
    ledgers.set(database, ledger);
    const claimed = new Set(await ledger.claimed(keys));
    copies += claimed.size;
    await emptied.addCopies(database, [...claimed]);
    const unclaimed = keys.filter((key) => !claimed.has(key));
    for (const batch of sides.byOwner(database, unclaimed)) {
      const absent = new Set(await sides.absent(batch));
      foreign.add([...absent]);
      const onBoth = batch.keys.filter((key) => !absent.has(key));
      const left = (await resolveConflicts?.({ ...batch, keys: onBoth }, ledger)) ?? onBoth;
      copies += onBoth.length - left.length;
      conflicting.add(left);
    }
    return { done: keys.length };
  };
  await StepQueue.run({ clock: systemClock, concurrency: () => PAGES_AT_ONCE }, async (queue) => {
    for await (const page of sides.scanTarget()) {
      throwIfStopped(signal);
      await queue.add({ keys: page.keys, run: () => look(page) });
    }
  });

  const findings = allowEmptied ? emptied.findings.map(asAccepted) : emptied.findings;
  if (conflicting.count > 0) {
    const message = `the target has ${counted(conflicting.count, 'key')} of the same name as on Codis, which no cutover under way put there`;
    findings.push(
      problem(
        'key-conflict',
        message,
        'they are never overwritten: rename or delete them there, or use an empty target',
        conflicting,
      ),
    );
  }
  if (foreign.count > 0) {
    const message = `the target has ${counted(foreign.count, 'key')} of its own`;
    findings.push(
      allowEviction
        ? problem(
            'target-not-empty',
            `${message}, which --allow-eviction could cost it`,
            'use an empty target, or leave out --allow-eviction',
            foreign,
          )
        : warning('target-not-empty', message, 'they are left alone', foreign),
    );
  }
  return { findings, copies, foreign: foreign.count };
}

function asAccepted({ code, message, count, examples }: CutoverFinding): CutoverFinding {
  return warning(code, `${message}, which a run deletes`, 'to keep them, leave out --allow-emptied', {
    count,
    examples,
  });
}

interface Tally {
  readonly source: SourceGroup | undefined;
  readonly database: number;
  copies: number;
  readonly lacking: KeyCount;
}

/** Finds groups that have lost their keys since an earlier run copied them. A new run would delete the last copies. */
class EmptiedSources {
  private readonly tallies = new Map<string, Tally>();

  private constructor(
    private readonly sides: Sides,
    /** The groups that are unchanged since an earlier run. A key that they lack was deleted by a client. */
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

/** Records in the ledger the data generation in which each source is followed, for a later run. */
export async function markFollowed(endpoints: Endpoints): Promise<void> {
  await callOnMarks(endpoints, 'SADD');
}

/** The sources whose data generation and slots an earlier run has recorded. */
export async function findFollowed(endpoints: Endpoints): Promise<SourceGroup[]> {
  const found = await callOnMarks(endpoints, 'SISMEMBER');
  return endpoints.sources.filter((_, index) => found[index] === 1);
}

function callOnMarks({ sources, target, databases }: Endpoints, command: 'SADD' | 'SISMEMBER'): Promise<unknown[]> {
  const ledger = new Ledger(target, databases.onTarget(databases.only ?? 0));
  return ledger.call(
    sources.map(({ dataGeneration, slots }) => ledger.fact(command, `${dataGeneration}/${slots.join()}`)),
  );
}
