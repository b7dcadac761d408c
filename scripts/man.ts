/** `npm run man`: writes the man page and docs/reference/. */
import { mkdirSync, writeFileSync } from 'node:fs';
import { dirname } from 'node:path';
import { buildProgram } from '../src/commands/program.js';
import { manPage } from './man-page.js';
import { referencePages } from './reference/pages.js';

const program = await buildProgram();
const reference = await referencePages(process.cwd(), program);
for (const [path, text] of [['man/codis-admin.1', manPage(program)] as const, ...reference]) {
  mkdirSync(dirname(path), { recursive: true });
  writeFileSync(path, text);
}
