/** Builds dist/. npm runs this on `npm ci`, on `npm pack`, and in its clone of a git URL. */
import { chmodSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { build, installNpmPackages, projectRoot } from './prerequisites.js';

const { _PACOTE_NO_PREPARE_: fromGit, npm_config_global: global, npm_config_install_links: installLinks } = process.env;
if (fromGit && global === 'true' && installLinks !== 'true') {
  // npm would link to its temporary clone, delete the clone, and report success.
  console.error('To install codis-admin from git, add a flag: npm install --global --install-links URL');
  process.exit(1);
}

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
build();
chmodSync(join(projectRoot, 'dist/bin/codis-admin.js'), 0o755);
