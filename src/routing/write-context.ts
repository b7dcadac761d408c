import type { Context } from '../clients/context.js';
import type { Pacing } from '../model/settings.js';
import type { Meter } from '../run/meter.js';
import type { LiveWriter } from '../zk-store/store.js';
import type { Router } from './router.js';

/** What work on a live cluster needs, for the holder of the product's lock. */
export interface WriteContext extends Context {
  readonly writer: LiveWriter;
  readonly router: Router;
  readonly pacing: Pacing;
  readonly meter: Meter;
}
