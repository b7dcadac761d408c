import { setTimeout } from 'node:timers/promises';
import type { Clock } from './interfaces.js';

export const systemClock: Clock = {
  now: () => performance.now(),
  sleep: (milliseconds, signal) => setTimeout(milliseconds, undefined, { signal }).catch(() => undefined),
};
