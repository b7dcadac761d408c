/** What the plan, the result and the history of a change say alike. */
import { formatExactDuration } from '../model/quantities.js';
import type { KeySelection } from './scan.js';
import type { Expiry } from './ttls.js';

/** Such as `'a*' in database 3`. */
export function describeMatch({ filter, database }: KeySelection): string {
  return filter.describe() + (database === undefined ? '' : ` in database ${database}`);
}

/** Such as `a TTL of 7d to 8d`. */
export function describeExpiry({ ttlMs, spreadMs }: Expiry): string {
  return `a TTL of ${formatExactDuration(ttlMs)}${spreadMs > 0 ? ` to ${formatExactDuration(ttlMs + spreadMs)}` : ''}`;
}
