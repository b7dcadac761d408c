/** Prints "N passed, N failed" from vitest's JSON reports. */
import { readFileSync } from 'node:fs';

let [passed, failed] = [0, 0];
for (const path of process.argv.slice(2)) {
  const { numPassedTests, numFailedTests, testResults } = JSON.parse(readFileSync(path, 'utf8'));
  // A file that fails to load, or in a hook, has no failed test to count.
  const brokenFiles = testResults.filter(
    (file) => file.status === 'failed' && file.assertionResults.every((test) => test.status !== 'failed'),
  );
  passed += numPassedTests;
  failed += numFailedTests + brokenFiles.length;
}
console.log(`${passed} passed, ${failed} failed`);
