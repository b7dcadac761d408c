import type { Reporter } from '../model/progress.js';

/** Unlike a command's reporter, it says a thing each time that it happens. */
export type Log = Pick<Reporter, 'note' | 'warn'>;
