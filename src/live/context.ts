import type { Reporter } from '../model/progress.js';
import type { Pacing, Settings } from '../model/settings.js';
import type { Remotes } from '../remote/remotes.js';
import type { LiveWriter } from '../zk-store/store.js';
import type { Meter } from './meter.js';
import type { Router } from './router.js';

/** What any work on a live cluster needs. Progress goes up through `report`, cancellation comes down by `signal`. */
export interface Context {
  readonly settings: Settings;
  readonly remotes: Remotes;
  readonly report: Reporter;
  readonly signal: AbortSignal;
}

/** The same, for the holder of the product's lock. */
export interface WriteContext extends Context {
  readonly writer: LiveWriter;
  readonly router: Router;
  readonly pacing: Pacing;
  readonly meter: Meter;
}
