/** Files just under the limit on size, each built to cost the most. */
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { runCli, tempDir } from '../support/index.js';

const fill = (unit: string, megabytes = 3.9) => unit.repeat((megabytes * 2 ** 20) / unit.length);
const MOVE = '{"source":1,"target":2,"slots":"0-1023"}';
const moves = `[${Array(95_000).fill(MOVE)}]`;
const plan = (changes: string) =>
  `{"format":"codis-admin plan","version":1,"product":"a","fingerprints":[],"checksum":"","changes":[${changes}]}`;
const deepKeys = () => Array.from({ length: 55_000 }, (_, n) => `k${n}${'.a'.repeat(30)}=1\n`).join('');

test.for<[string, string, () => string]>([
  ['plan', 'more than 32 levels', () => `${fill('a.')}a = 1`],
  ['plan', 'more than 32 levels', () => `[${fill('"a".')}a]`],
  ['plan', 'keys and values', deepKeys],
  ['plan', 'key or number of more than', () => `[[group]]\nid = ${fill('9')}`],
  ['plan', 'unknown key', () => `"${fill('k')}" = 1`],
  ['plan', 'longer than the limit', () => `[[group]]\nid = 1\nservers = []\nslots = "${fill('0-1023,')}"`],
  ['plan', 'longer than the limit', () => `product = """${fill('\\n')}"""`],
  ['plan', 'not valid TOML', () => `product = "${fill('\\"')}`],
  ['plan', 'more often than a plan can', () => plan(`{"kind":"move-slots","moves":${moves}}`)],
  ['plan', 'is not a valid plan', () => plan(`{"kind":"add-group","group":1,"${fill('k')}":1}`)],
  ['config restore', 'more entries than', () => `{"slots":[],"journal":{"version":1,"copies":${moves}}}`],
  ['config restore', 'must be a whole number', () => `{"slots":[{"id":${fill('9', 15)}}]}`],
  ['config restore', 'strings take more', () => `{"slots":[],"siblings":{"a":"${fill('k', 15)}"}}`],
  ['config restore', 'is not the path of a node', () => `{"slots":[],"siblings":{"/${fill('k', 5.9)}":""}}`],
  ['config restore', 'U+201C', () => '{“slots”:[]}'],
  ['status -c', 'key or number of more than', () => `sentinel_quorum = ${fill('0', 0.9)}1`],
])('%s refuses a file in few words and little memory: %s', async ([command, cause, contents]) => {
  const file = join(tempDir(), 'input');
  writeFileSync(file, contents());
  const env = { CODIS_FILESYSTEM: tempDir(), CODIS_PRODUCT: 'a', NODE_OPTIONS: '--max-old-space-size=256' };
  const { code, stderr } = await runCli([...command.split(' '), file], { env });
  expect([code, stderr.slice(0, 2000)]).toEqual([2, expect.stringContaining(cause)]);
  expect(stderr.length).toBeLessThan(1000);
});
