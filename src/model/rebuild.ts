/** What `config rebuild` decided where the evidence was not plain. */

/**
 * - `empty`: no proxy routes the slot, and no server has a key of it.
 * - `claimed-twice`: more than one group has keys of it, or one that the proxies do not use has.
 * - `proxies-disagree`: the proxies send it to different groups.
 * - `moving`: it is part-way through a move.
 * - `offline`: the proxies serve other slots, and not this one.
 */
export type Doubt = 'empty' | 'claimed-twice' | 'proxies-disagree' | 'moving' | 'offline';

export interface SlotDecision {
  readonly doubt: Doubt;
  /** As ranges. */
  readonly slots: string;
  /** The owner; during a move, the source. Null for none. */
  readonly group: number | null;
  readonly target: number | null;
  /** Completes "because …". */
  readonly reason: string;
  /** Every group that has keys of these slots. */
  readonly holders: readonly { readonly group: number; readonly keys: number }[];
}
