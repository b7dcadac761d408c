/** Lists or counts the keys that match. Each comes once, also if its slot moves meanwhile. */
import { isTrashKey, keyFields, TRASH_PREFIX } from '../model/keys.js';
import { counted } from '../model/quantities.js';
import type { KeyMatches } from '../model/reports.js';
import type { Cluster } from '../product/cluster.js';
import { withKeyScanner } from './scan.js';
import type { KeySelection, KeyVisitor } from './scan.js';
import { SeenKeys } from './seen-keys.js';

export interface ListRequest extends KeySelection {
  readonly limit?: number;
  /** Returns false if no more are wanted. */
  print?(database: number, keys: readonly Buffer[], signal: AbortSignal): Promise<boolean>;
  /** The checks of the change that this listing previews. */
  readonly check?: KeyVisitor['check'];
}

export interface Listing extends KeyMatches {
  /** A killed `key delete` has left a big key to free. */
  readonly hasTrash: boolean;
}

const MAX_EXAMPLES = 10;

export function listKeys(cluster: Cluster, request: ListRequest): Promise<Listing> {
  const { limit = Infinity, check } = request;
  const seen = new SeenKeys();
  const examples: KeyMatches['examples'][number][] = [];
  let [matched, hasTrash] = [0, false];
  return withKeyScanner(cluster, 'key-list', request, async ({ scan }) => {
    const { strays, hasRepeated } = await scan({
      phase: 'scan',
      check,
      async visit({ database, keys, signal }) {
        const fresh = keys.filter((key) => seen.add(database, key)).slice(0, limit - matched);
        matched += fresh.length;
        for (const key of fresh.slice(0, MAX_EXAMPLES - examples.length))
          examples.push({ ...keyFields(key), database });
        const isWanted = fresh.length === 0 || (await request.print?.(database, fresh, signal)) !== false;
        return isWanted && matched < limit;
      },
      visitOwn: ({ keys }) => Promise.resolve(void (hasTrash ||= keys.some(isTrashKey))),
    });
    if (hasRepeated && seen.isFull) cluster.report.warn('some slots were scanned twice, so a key may have come twice');
    warnOfStrays(cluster, request, strays);
    if (hasTrash) {
      cluster.report.warn(
        `a key delete has yet to free some big keys (${TRASH_PREFIX}*); if it was cut short, run it again`,
      );
    }
    return { matched, examples, strays, hasTrash };
  });
}

/** A stray may be stale, or live data that only a script finds, and nothing on the server tells which. */
export function warnOfStrays({ report }: Cluster, { filter }: KeySelection, strays: number): void {
  if (strays === 0) return;
  const left = `left out ${counted(strays, 'stray key')}, on a group that does not own the slot`;
  report.warn(`${left}; see codis-admin key strays ${filter.flags}`.trimEnd());
}
