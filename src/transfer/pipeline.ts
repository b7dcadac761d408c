/** Keeps several pieces of a copy under way at once, so that both servers work and distance costs little. */

/** A bounded amount of work. No two pieces that are under way may write different states of one key. */
export interface Piece {
  /** The keys that are not yet copied if this piece never runs. */
  readonly keys: readonly Buffer[];
  /** How long it takes beyond its round trips, where that is much. */
  readonly expectedMs?: number;
  /** It blocks a server, so that the calls of a piece beside it could time out. */
  readonly alone?: boolean;
  run(): Promise<PieceResult>;
}

export interface PieceResult {
  /** How many keys are now done. */
  readonly keys: number;
  /** What this piece found still to be done. */
  readonly next?: readonly Piece[];
}

export interface PipelineOptions {
  /** Most pieces under way. */
  width(): number;
  /** Called for one piece at a time. It may wait or throw. */
  afterEach(keys: number, since: number): Promise<void> | void;
  /** No piece starts that would end after this moment of `performance.now()`. */
  readonly deadline?: number;
}

export class Pipeline {
  /** The pieces that the deadline kept from starting. */
  readonly unstarted: Piece[] = [];
  private readonly waiting: Piece[] = [];
  private readonly running: Promise<PieceResult>[] = [];
  private lastStarted: Piece | undefined;
  private since = performance.now();

  constructor(private readonly options: PipelineOptions) {}

  /** Returns once the piece has started and there is room for another. */
  add(piece: Piece): Promise<void> {
    this.waiting.push(piece);
    return this.runWhile(() => this.waiting.length > 0 || this.running.length >= this.options.width());
  }

  finish(): Promise<void> {
    return this.runWhile(() => this.running.length > 0);
  }

  /** Waits for what is under way and starts nothing more, so that no write lands after a failure was handled. */
  async abandon(): Promise<void> {
    await Promise.allSettled(this.running.splice(0));
  }

  private async runWhile(isBusy: () => boolean): Promise<void> {
    try {
      for (this.startWaiting(); isBusy(); this.startWaiting()) {
        const { keys, next = [] } = await (this.running.shift() as Promise<PieceResult>);
        this.waiting.unshift(...next);
        await this.options.afterEach(keys, this.since);
        this.since = performance.now();
      }
    } catch (error) {
      await this.abandon();
      throw error;
    }
  }

  private startWaiting(): void {
    while (this.waiting.length > 0 && this.running.length < this.options.width()) {
      if (this.running.length > 0 && (this.lastStarted?.alone || this.waiting[0]?.alone)) return;
      const piece = this.waiting.shift() as Piece;
      if (performance.now() + (piece.expectedMs ?? 0) > (this.options.deadline ?? Infinity)) {
        this.unstarted.push(piece);
        continue;
      }
      this.lastStarted = piece;
      const result = piece.run();
      // Its failure is thrown when its turn comes.
      result.catch(() => undefined);
      this.running.push(result);
    }
  }
}
