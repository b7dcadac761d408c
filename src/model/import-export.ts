/** The reports of `key import` and `key export`. */

export interface KeyCopyPlan {
  readonly source: string;
  readonly target: string;
  /** Keys that the target has already, with the same value and TTL. */
  readonly equal: number;
  /** Keys of the target that `--replace` overwrites, or deletes because an unfinished run left them. */
  readonly replaced: number;
  /** Names of some of the `replaced` keys, quoted. */
  readonly examples: readonly string[];
}

export interface KeyCopyResult extends KeyCopyPlan {
  /** The source's keys that were compared at the end; in a dry run, those that it has now. */
  readonly keys: number;
}
