/** The interface of the two ways to move slots: copy/mover.ts and slotsmgrt/mover.ts. */
import type { Context } from '../clients/context.js';
import type { Server } from '../clients/remotes.js';
import type { Pacing } from '../model/settings.js';
import type { Move, Topology } from '../model/topology.js';
import type { WriteContext } from '../routing/write-context.js';

/** A move with its two masters, as they answered just now. */
export interface Pair {
  readonly move: Move;
  readonly source: Server;
  readonly target: Server;
}

/** What a check of a pair may look at. */
export interface CheckContext extends Context {
  readonly topology: Topology;
  readonly pacing: Pacing;
  readonly viaDashboard: boolean;
}

export interface Job extends Move {
  /** An earlier run got further than queueing. */
  readonly started: boolean;
  /** What `countKeys` gave, which the progress expects. */
  readonly keys: number;
}

export interface Mover {
  /** Refuses a pair that this mover could not finish. It changes nothing and stalls no server. */
  check(context: CheckContext, pair: Pair): Promise<void>;
  /** What to do when `sendKey` fails. */
  readonly sendHint: string;
  /** Sends one key of database 0 to the target, the way that this mover's keys go. */
  sendKey(context: Context, pair: Pair, key: Buffer, waitMs: number): Promise<void>;
  /** How many keys are still to move, for the progress. It may be an estimate. */
  countKeys(context: WriteContext, move: Move): Promise<number>;
  /** The metadata with the move queued. Slots that are queued already stay as they are. */
  journal(topology: Topology, move: Move): Topology;
  /** Groups jobs into the lists that `run` takes at once. */
  bundle(jobs: readonly Job[]): Job[][];
  /** Starts or resumes journalled jobs, and returns once their slots belong to their targets. */
  run(context: WriteContext, jobs: readonly Job[]): Promise<void>;
  /** Refuses an abort that would have to stop half-way, for a cause other than its return trip. */
  checkAbort?(context: CheckContext, move: Move): Promise<void>;
  /**
   * Takes back slots that have started. One that clients may have written on the target is finished, and journalled
   * as a return trip for `run`.
   */
  abort(context: WriteContext, move: Move, force: boolean): Promise<void>;
}
