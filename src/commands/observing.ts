/** What `status` and `serve` have in common. */
import { usage } from '../model/errors.js';
import { parseDuration } from '../model/quantities.js';
import type { Session } from './session.js';

export const DEFAULT_INTERVAL_MS = 1000;
const LEAST_INTERVAL_MS = 100;
const SHORT_TIMEOUT_MS = 2000;

export function parseInterval(text: string): number {
  const interval = parseDuration(text);
  if (interval < LEAST_INTERVAL_MS) throw usage('bad-duration', `--interval must be at least ${LEAST_INTERVAL_MS}ms`);
  return interval;
}

/** Short unless `--timeout` is given: an overview must not hang on the dead component that it is there to show. */
export function observationTimeoutMs({ options, settings }: Session): number {
  return options.timeout === undefined ? SHORT_TIMEOUT_MS : settings.timeoutMs;
}
