import { PerformanceObserver } from 'node:perf_hooks';
import { getHeapSpaceStatistics, setFlagsFromString } from 'node:v8';

const YOUNG_GENERATION_BYTES = 16 * 1024 * 1024;

/**
 * A small young generation is collected often, which frees the buffers of finished batches. But if the batches in
 * flight fill it, each is copied twice and promoted, at a fifth of the run's CPU time. V8 reads its own limit only at
 * start-up, so the growth is stopped here; it goes on after an idle time has shrunk the space.
 */
export function limitHeapGrowth(): void {
  let factor = 2;
  new PerformanceObserver(() => {
    const young = getHeapSpaceStatistics().find(({ space_name }) => space_name === 'new_space');
    const wanted = (young?.space_size ?? 0) >= YOUNG_GENERATION_BYTES ? 1 : 2;
    if (wanted !== factor) setFlagsFromString(`--semi-space-growth-factor=${(factor = wanted)}`);
  }).observe({ type: 'gc' });
}
