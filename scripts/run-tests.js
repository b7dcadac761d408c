/** `npm test [-- VITEST_ARGUMENTS]` */
import { installDebianPackages, installNpmPackages, run } from './prerequisites.js';

// CI also has the tools without which a few tests are skipped.
const optional = process.env.CI ? ['git', 'man-db', 'mandoc', 'zsh', 'fish'] : [];

installDebianPackages(['redis-server', 'zookeeper', 'etcd-server', ...optional]);
installNpmPackages('--ignore-scripts');
run(process.execPath, ['node_modules/vitest/vitest.mjs', 'run', ...process.argv.slice(2)]);
