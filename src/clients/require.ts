import { createRequire } from 'node:module';

/** Loads a CommonJS package. To import one has Node parse it twice, which shows in the time of every command. */
export const requirePackage = createRequire(import.meta.url);
