/** Builds the page of `serve` into dist/page/. */
import { cpSync } from 'node:fs';
import { join } from 'node:path';
import { projectRoot, tsc } from './prerequisites.js';

// The page imports only types from src/, which would otherwise be built a second time.
tsc('--noCheck', '--noResolve', '--project', 'page');
cpSync(join(projectRoot, 'page'), join(projectRoot, 'dist/page'), {
  recursive: true,
  filter: (path) => !/\.(ts|json)$/.test(path),
});
