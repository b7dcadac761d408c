/** `npm run man` */
import { mkdirSync, writeFileSync } from 'node:fs';
import { buildProgram } from '../src/commands/program.js';
import { manPage } from './man-page.js';

mkdirSync('man', { recursive: true });
writeFileSync('man/codis-admin.1', manPage(await buildProgram()));
