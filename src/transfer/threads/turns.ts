/** A thread's part of a pass over one source: it scans, and copies or compares, for one turn at a time. */
import { SLOT_COUNT, slotOfKey } from '../../model/slots.js';
import type { Clock, CopyResult, Page, Pass, ScannedPage } from '../interfaces.js';
import { concurrencyFor, PAGE_KEYS, StepQueue } from '../step-queue.js';
import type { Step } from '../step-queue.js';

/** What a thread does with keys. It deletes none, and whatever is in doubt it leaves to the engine. */
export interface PageWork {
  readonly roundTripMs: number;
  scan(): AsyncIterable<Page>;
  /** By default, every key. */
  takes?(key: Buffer): boolean;
  /** The sink may have the keys already. Undefined leaves them to the engine. */
  copy?(page: Page): Promise<CopyResult> | undefined;
  /** Gives the keys that it did not find equal. */
  compare(page: Page): Promise<readonly Buffer[]>;
  /** Whether the engine must see this key, though it was copied or found equal. */
  needsEngine?(key: Buffer): boolean;
  /** Whether the engine may know better than this failure of a copy. */
  mayBeWrong?(error: unknown): boolean;
}

export interface TurnRequest {
  readonly kind: 'copy' | 'compare';
  readonly maxKeys: number;
  /** By `nameOf`, the keys that the engine copies in parts. Nothing else may write their copies. */
  readonly bigKeys: ReadonlySet<string>;
  /** The slots in which a comparison copies what differs. */
  readonly outdated: ReadonlySet<number>;
}

export interface TurnResult {
  readonly database: number;
  /** By slot, the keys that are done. */
  readonly settled: Uint32Array;
  /** The keys that are left to the engine, in latin1. */
  readonly names: string[];
}

/** The engine's side of a pass. It asks for a turn only when it wants the next page. */
export async function* pagesOfTurns(
  pass: Omit<Pass, 'slots'>,
  take: (request: TurnRequest) => Promise<TurnResult | undefined>,
): AsyncGenerator<ScannedPage> {
  for (;;) {
    const bigKeys = new Set(pass.bigKeys().map(({ database, key }) => nameOf(database, key)));
    const result = await take({
      kind: pass.kind,
      maxKeys: pass.maxKeys(),
      bigKeys,
      outdated: new Set(pass.outdated()),
    });
    if (result === undefined) return;
    const { database, settled, names } = result;
    yield { database, settled, keys: names.map((name) => Buffer.from(name, 'latin1')) };
  }
}

function nameOf(database: number, key: Buffer): string {
  return `${database} ${key.toString('latin1')}`;
}

/** Between turns the engine copies written keys, and obeys a pause or a stop. */
const TURN_MS = 200;
/** A turn takes no more pages once it has left this many bytes of names. */
const MAX_LEFT_BYTES = 1024 * 1024;

export class Turns {
  private readonly scan: AsyncIterator<Page>;
  /** Listed, and not yet begun. They are only names, so nothing that was read in one turn is written in another. */
  private readonly waiting: Page[] = [];

  constructor(
    private readonly work: PageWork,
    private readonly clock: Pick<Clock, 'now'>,
  ) {
    this.scan = work.scan()[Symbol.asyncIterator]();
  }

  /** Undefined after the last key. However it ends, no write is under way afterwards. */
  async take(request: TurnRequest): Promise<TurnResult | undefined> {
    const { work, clock, waiting } = this;
    const first = await this.peek();
    if (first === undefined) return undefined;
    const { database } = first;
    const turn = new Turn(work, clock, request, database);
    await StepQueue.run({ clock, concurrency: () => concurrencyFor(work.roundTripMs) }, async (queue) => {
      let room = request.maxKeys;
      do {
        const { keys } = waiting.shift() as Page;
        const count = Math.min(keys.length, room, PAGE_KEYS);
        if (count < keys.length) waiting.unshift({ database, keys: keys.slice(count) });
        room -= count;
        if (count > 0) await queue.add(turn.stepOf(keys.slice(0, count)));
      } while (room > 0 && !turn.isOver && (await this.peek())?.database === database);
    });
    waiting.unshift(...turn.postponed);
    return turn.result;
  }

  async close(): Promise<void> {
    await this.scan.return?.();
  }

  private async peek(): Promise<Page | undefined> {
    if (this.waiting.length > 0) return this.waiting[0];
    const next = await this.scan.next();
    if (!next.done) this.waiting.push(next.value);
    return this.waiting[0];
  }
}

class Turn {
  readonly result: TurnResult;
  /** Keys with large values, for which the time did not suffice. */
  readonly postponed: Page[] = [];
  private readonly endsAt: number;
  private leftBytes = 0;
  private hasSettled = false;

  constructor(
    private readonly work: PageWork,
    private readonly clock: Pick<Clock, 'now'>,
    private readonly request: TurnRequest,
    private readonly database: number,
  ) {
    this.result = { database, settled: new Uint32Array(SLOT_COUNT), names: [] };
    this.endsAt = clock.now() + TURN_MS;
  }

  get isOver(): boolean {
    return this.clock.now() > this.endsAt || this.leftBytes > MAX_LEFT_BYTES;
  }

  stepOf(listed: readonly Buffer[]): Step {
    const { database, request } = this;
    const { bigKeys, kind } = request;
    const isBig = (key: Buffer): boolean => bigKeys.size > 0 && bigKeys.has(nameOf(database, key));
    const keys = this.leaveWhere(listed, (key) => isBig(key) || this.work.takes?.(key) === false);
    return step(keys, () => (kind === 'copy' ? this.copy(keys) : this.compare(keys, true)));
  }

  private async compare(keys: readonly Buffer[], mayCopy: boolean): Promise<Step[]> {
    const { outdated } = this.request;
    const differing = await this.work.compare({ database: this.database, keys });
    this.settle(without(keys, differing));
    const due = this.leaveWhere(differing, (key) => !mayCopy || !outdated.has(slotOfKey(key)));
    return [step(due, () => this.copy(due))];
  }

  private async copy(keys: readonly Buffer[], copyMore?: () => Promise<CopyResult>): Promise<Step[]> {
    const { work, database } = this;
    // Until some key is done, the turn goes on: on a slow link it might otherwise never get to any.
    if (copyMore !== undefined && this.isOver && this.hasSettled) {
      this.postponed.push({ database, keys });
      return [];
    }
    const result = await (copyMore?.() ?? work.copy?.({ database, keys }))?.catch((error: unknown) => {
      if (!work.mayBeWrong?.(error)) throw error;
    });
    if (result === undefined) {
      this.leaveWhere(keys, () => true);
      return [];
    }
    const { big = [], rest = [] } = result;
    const bigKeys = new Set(big.map(({ key }) => nameOf(database, key)));
    const visited = without(
      keys,
      rest.flatMap((more) => more.keys),
    );
    const copied = big.length === 0 ? visited : this.leaveWhere(visited, (key) => bigKeys.has(nameOf(database, key)));
    const next = rest.map((more) => step(more.keys, () => this.copy(more.keys, () => more.copy())));
    // No later pass follows a comparison, so what it copies is compared at once.
    if (this.request.kind === 'compare') return [step(copied, () => this.compare(copied, false)), ...next];
    this.settle(copied);
    return next;
  }

  private settle(keys: readonly Buffer[]): void {
    const { settled } = this.result;
    for (const key of this.leaveWhere(keys, (each) => this.work.needsEngine?.(each) === true)) {
      const slot = slotOfKey(key);
      settled[slot] = (settled[slot] ?? 0) + 1;
      this.hasSettled = true;
    }
  }

  /** Gives the others. */
  private leaveWhere(keys: readonly Buffer[], isLeft: (key: Buffer) => boolean): Buffer[] {
    return keys.filter((key) => {
      if (!isLeft(key)) return true;
      this.result.names.push(key.toString('latin1'));
      this.leftBytes += key.length;
      return false;
    });
  }
}

function step(keys: readonly Buffer[], run: () => Promise<Step[]>): Step {
  return { keys, run: async () => ({ done: 0, next: keys.length === 0 ? [] : await run() }) };
}

function without(keys: readonly Buffer[], others: readonly Buffer[]): readonly Buffer[] {
  if (others.length === 0) return keys;
  const excluded = new Set(others);
  return keys.filter((key) => !excluded.has(key));
}
