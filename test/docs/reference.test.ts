import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { referencePages } from '../../scripts/reference/pages.js';
import { buildProgram } from '../../src/commands/program.js';
import { ERRORS, SERVE_ERRORS } from '../../src/model/error-codes.js';
import { CUTOVER_FINDINGS, FINDING_CODES } from '../../src/model/finding-codes.js';
import { projectRoot } from '../support/index.js';

const read = (...path: string[]) => readFileSync(join(projectRoot, ...path), 'utf8');

test('the reference is up to date; if not, run "npm run man"', { timeout: 300_000 }, async () => {
  const pages = await referencePages(projectRoot, await buildProgram());
  const written = readdirSync(join(projectRoot, 'docs/reference')).map((name) => `docs/reference/${name}`);
  expect(written.sort()).toEqual([...pages.keys()].sort());
  for (const [path, text] of pages) expect(read(path), path).toBe(text);
});

test('no code is defined that nothing raises', () => {
  const source = readdirSync(join(projectRoot, 'src'), { recursive: true })
    .map(String)
    .filter((name) => name.endsWith('.ts') && !name.endsWith('-codes.ts'))
    .map((name) => read('src', name).replace(/\bhasCode\([^)]*\)/g, ''))
    .join('\n');
  const tables = [...Object.values(ERRORS), SERVE_ERRORS, CUTOVER_FINDINGS];
  const codes = [...tables.flatMap((table) => Object.keys(table)), ...FINDING_CODES];
  // These are built from the role of a peer.
  const byRole = /^(server|sentinel|proxy|dashboard)-(unreachable|error)$/;
  expect(codes.filter((code) => !source.includes(`'${code}'`) && !byRole.test(code))).toEqual([]);
});
