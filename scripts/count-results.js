/** Prints "N passed, N failed" from a vitest JSON report. */
import { readFileSync } from 'node:fs';

const { numPassedTests, numFailedTests, testResults } = JSON.parse(readFileSync(process.argv[2], 'utf8'));

// A file that fails to load, or in a hook, has no failed test to count.
const brokenFiles = testResults.filter(
  (file) => file.status === 'failed' && file.assertionResults.every((test) => test.status !== 'failed'),
);
console.log(`${numPassedTests} passed, ${numFailedTests + brokenFiles.length} failed`);
