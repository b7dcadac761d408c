/** What a dry run expects of the moves that it plans. */
import type { BigKey } from './inspection.js';

export interface GroupMemory {
  readonly group: number;
  /** The master's `used_memory`, now and after the moves. */
  readonly bytesBefore: number;
  readonly bytesAfter: number;
  /** Null for no limit. */
  readonly maxBytes: number | null;
}

/** Also the `estimate` of a JSON document. */
export interface Forecast {
  readonly keys: number;
  readonly bytes: number;
  /** How many of the keys were measured one by one. The rest were taken to be like them. */
  readonly keysMeasured: number;
  readonly waves: number;
  readonly durationMs: number;
  readonly groups: readonly GroupMemory[];
  /** Of the keys that were measured, largest first. */
  readonly biggestKeys: readonly BigKey[];
  /** How the figures were arrived at, in sentences. */
  readonly basis: readonly string[];
}
