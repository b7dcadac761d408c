/** Installs what a fresh clone lacks. This runs before `npm ci` has, so it may import only from Node. */
import { spawnSync } from 'node:child_process';
import { existsSync, readFileSync } from 'node:fs';
import { delimiter, join } from 'node:path';
import { fileURLToPath } from 'node:url';

export const projectRoot = fileURLToPath(new URL('..', import.meta.url));

const isOnPath = (program) => (process.env.PATH ?? '').split(delimiter).some((dir) => existsSync(join(dir, program)));

/** Debian's packages, each with the test of whether its contents are here, from whatever source. */
const IS_INSTALLED = {
  'redis-server': () => isOnPath('redis-server'),
  zookeeper: () =>
    isOnPath('java') && (Boolean(process.env.ZOOKEEPER_CLASSPATH) || existsSync('/usr/share/java/zookeeper.jar')),
  'etcd-server': () => isOnPath('etcd'),
  git: () => isOnPath('git'),
  'man-db': () => isOnPath('mandb'),
  mandoc: () => isOnPath('mandoc'),
  zsh: () => isOnPath('zsh'),
  fish: () => isOnPath('fish'),
  chromium: () => isOnPath('chromium'),
  prometheus: () => isOnPath('promtool'),
  tmux: () => isOnPath('tmux'),
};

/** Runs a program in the project's root, and ends this process if it fails. */
export function run(program, args, options = {}) {
  const { status, error } = spawnSync(program, args, { cwd: projectRoot, stdio: 'inherit', ...options });
  if (error !== undefined) console.error(`Could not run ${program}: ${error.message}`);
  if (status !== 0) process.exit(status ?? 1);
}

export function tsc(...args) {
  run(process.execPath, [join(projectRoot, 'node_modules/typescript/bin/tsc'), ...args]);
}

/** Builds dist/, without checking types. */
export function build() {
  tsc('--noCheck');
  run(process.execPath, ['scripts/build-page.js']);
}

export function installNpmPackages(...npmOptions) {
  const { dependencies, devDependencies } = JSON.parse(readFileSync(join(projectRoot, 'package.json'), 'utf8'));
  const names = Object.keys({ ...dependencies, ...devDependencies });
  if (names.every((name) => existsSync(join(projectRoot, 'node_modules', name, 'package.json')))) return;
  console.error('Installing the npm dependencies with `npm ci`.');
  // Its output goes to stderr, since the stdout of `npm pack` is the tarball's name.
  run('npm', ['ci', '--include=dev', '--no-audit', '--no-fund', ...npmOptions], { stdio: ['ignore', 2, 2] });
}

export function installDebianPackages(names) {
  const missing = names.filter((name) => !IS_INSTALLED[name]());
  if (missing.length === 0) return;
  const asRoot = process.getuid?.() === 0 ? [] : ['sudo'];
  if (![...asRoot, 'apt-get'].every(isOnPath)) {
    console.error(
      `Install these and run again, since it takes apt-get and root to do it for you: ${missing.join(', ')}`,
    );
    if (missing.includes('zookeeper'))
      console.error('ZooKeeper needs java on PATH, and its jars in ZOOKEEPER_CLASSPATH.');
    process.exit(1);
  }
  console.error(`Installing with ${[...asRoot, 'apt-get'].join(' ')}: ${missing.join(', ')}. No service is started.`);
  const [program, ...args] = [...asRoot, 'sh', join(projectRoot, 'scripts/apt-install.sh'), ...missing];
  run(program, args);
}
