/** `npm test`, `npm run test:unit` and `npm run test:slow`. What follows their `--` goes to vitest. */
import { installDebianPackages, installNpmPackages, run } from './prerequisites.js';

const [tier, ...args] = process.argv.slice(2);

// CI also has the tools without which a few tests are skipped.
const optional = process.env.CI ? ['git', 'man-db', 'mandoc', 'zsh', 'fish', 'chromium', 'prometheus'] : [];

if (tier !== 'unit') installDebianPackages(['redis-server', 'zookeeper', 'etcd-server', ...optional]);
installNpmPackages('--ignore-scripts');
run(process.execPath, ['node_modules/vitest/vitest.mjs', 'run', ...args], { env: { ...process.env, TEST_TIER: tier } });
