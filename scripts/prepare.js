/** Builds dist/. npm runs this on `npm ci`, on `npm pack`, and in its clone of a git URL. */
import { chmodSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { installNpmPackages, projectRoot, tsc } from './prerequisites.js';

// A global install from git gives this script no compiler, and passes on settings that would misplace one.
installNpmPackages(
  '--ignore-scripts',
  '--global=false',
  '--location=project',
  '--dry-run=false',
  `--prefix=${projectRoot}`,
);
// The output of a source file that has since been deleted must not be packed.
rmSync(join(projectRoot, 'dist'), { recursive: true, force: true });
tsc();
chmodSync(join(projectRoot, 'dist/bin/codis-admin.js'), 0o755);
