import { defineConfig } from 'vitest/config';

/** A file's name gives its tier. The quick tier includes the unit tests. With no tier named, any file can be run. */
const SLOW = 'test/**/*.slow.test.ts';
const UNIT = 'test/**/*.unit.test.ts';
const tier = process.env.TEST_TIER;

export default defineConfig({
  test: {
    include: [{ slow: SLOW, unit: UNIT }[tier ?? ''] ?? 'test/**/*.test.ts'],
    exclude: tier === 'quick' ? [SLOW] : [],
    // Unit tests need no build and start no process.
    globalSetup: tier === 'unit' ? [] : 'test/support/global-setup.ts',
    setupFiles: tier === 'unit' ? [] : 'test/support/file-setup.ts',
    // Each file runs several servers of its own.
    maxWorkers: 2,
    // These only end a hang: no test may depend on the machine's speed.
    testTimeout: 300_000,
    hookTimeout: 300_000,
    expect: { poll: { timeout: 60_000 } },
  },
});
