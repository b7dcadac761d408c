import { defineConfig } from 'vitest/config';

/** A file is in the slow tier by its name. With no tier named, any file can be run. */
const SLOW = 'test/**/*.slow.test.ts';
const tier = process.env.TEST_TIER;

export default defineConfig({
  test: {
    include: [tier === 'slow' ? SLOW : 'test/**/*.test.ts'],
    exclude: tier === 'quick' ? [SLOW] : [],
    globalSetup: 'test/support/global-setup.ts',
    setupFiles: 'test/support/file-setup.ts',
    // Each file runs several servers of its own.
    maxWorkers: 2,
    // These only end a hang: no test may depend on the machine's speed.
    testTimeout: 300_000,
    hookTimeout: 300_000,
    expect: { poll: { timeout: 60_000 } },
  },
});
