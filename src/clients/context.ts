import type { Reporter } from '../model/progress.js';
import type { Settings } from '../model/settings.js';
import type { Remotes } from './remotes.js';

/** What any work on a live cluster needs. Progress goes up through `report`, cancellation comes down by `signal`. */
export interface Context {
  readonly settings: Settings;
  readonly remotes: Remotes;
  readonly report: Reporter;
  readonly signal: AbortSignal;
}
