/** What the watchdog may mend. No change here moves or deletes a key, and every route comes from the metadata. */
import { diagnose } from '../health/diagnose/index.js';
import type { Change } from '../model/change.js';
import type { Finding } from '../model/finding.js';
import { hasLiveWriter } from '../model/observation.js';
import type { Observation } from '../model/observation.js';

/** In the order of mending: clients wait on the first two. */
const TROUBLES = {
  'promotion-unfinished': 'a run ended in the middle of a promotion',
  'proxy-locked': 'a run ended with slots locked',
  'proxy-offline': 'a proxy is offline',
  'failover-unrecorded': 'Sentinel has replaced a master',
} as const satisfies Partial<Record<Finding['code'], string>>;

export type Trouble = keyof typeof TROUBLES;

/** A finding that the watchdog looks into. */
export type Concern = Finding & { readonly code: Trouble };

export function concernsOf(seen: Observation, findings: readonly Finding[]): Concern[] {
  const { lock, holderStalled, recorded } = seen;
  // The lock of a dashboard, or of a frozen run, can be neither taken nor borrowed.
  if ((lock && lock.kind !== 'codis-admin') || holderStalled || recorded.corrupt.length > 0) return [];
  const clientsWait = !hasLiveWriter(seen) && findings.some(({ code }) => code === 'proxy-locked');
  const isDue = ({ code, running, fix, blocked }: Finding): boolean => {
    if (running || blocked !== undefined) return false;
    // Whether a resync is safe can depend on key counts, which only the look under the lock has.
    if (code === 'proxy-offline') return true;
    if (code === 'proxy-locked') return clientsWait;
    // A promotion that stalls nobody is left for a person to finish or to turn back.
    return fix !== undefined && (code === 'failover-unrecorded' || clientsWait);
  };
  return Object.keys(TROUBLES)
    .flatMap((code) => findings.filter((finding): finding is Concern => finding.code === code))
    .filter(isDue);
}

export function reasonFor(troubles: readonly Trouble[]): string {
  return `watchdog: ${[...new Set(troubles)].map((trouble) => TROUBLES[trouble]).join('; ')}`;
}

/** `seen` was observed under the lock, with the keys of suspect servers counted. */
export function repairsFor(seen: Observation): Change[] {
  return concernsOf(seen, diagnose(withoutAsyncRoutes(seen))).flatMap(({ fix }) => fix ?? []);
}

/**
 * Where an async transfer may be in flight, `check --fix` resumes the move in place of a resync, and that moves keys.
 * A resync is safe too, as in `proxy resync`: an edit waits such transfers out before it pushes.
 */
function withoutAsyncRoutes(seen: Observation): Observation {
  const proxies = seen.proxies.map((proxy) =>
    proxy.state === 'up'
      ? { ...proxy, routes: proxy.routes.map((route) => ({ ...route, forward_method: undefined })) }
      : proxy,
  );
  return { ...seen, proxies };
}
