/** Installs the package as users do, outside the checkout. npm fetches the dependencies from its registry or cache. */
import { execFile } from 'node:child_process';
import { cpSync, existsSync, readdirSync } from 'node:fs';
import { join, relative } from 'node:path';
import { promisify } from 'node:util';
import { beforeAll, describe, expect, test } from 'vitest';
import { PATIENT } from './cutover/support.js';
import {
  cleanEnv,
  expectKeysInPlace,
  findOnPath,
  loadMixedKeys,
  projectRoot,
  runCli,
  snapshot,
  spawnCli,
  startCluster,
  startRedis,
  startServe,
  succeeded,
  tempDir,
} from './support/index.js';

const INSTALL_TIMEOUT_MS = 600_000;
const NOT_IN_A_CLONE = ['.git', 'node_modules', 'dist', 'build'];

const clone = tempDir();
const run = (program, args, { cwd = tempDir(), env = {} } = {}) =>
  promisify(execFile)(program, args, { cwd, env: cleanEnv(env) });
const install = (prefix, ...args) =>
  run('npm', ['install', '--global', '--prefix', prefix, '--prefer-offline', '--no-audit', ...args]);

beforeAll(() => {
  cpSync(projectRoot, clone, {
    recursive: true,
    filter: (path) => !NOT_IN_A_CLONE.includes(relative(projectRoot, path)),
  });
});

async function tarball() {
  const destination = tempDir();
  const { stdout } = await run('npm', ['pack', '--silent', '--pack-destination', destination], { cwd: clone });
  return [join(destination, stdout.trim())];
}

async function gitUrl() {
  const git = (...args) =>
    run('git', ['-c', 'user.name=test', '-c', 'user.email=test@example.com', ...args], { cwd: clone });
  await git('init');
  await git('add', '.');
  await git('commit', '--allow-empty', '--no-gpg-sign', '--message', 'Test');
  return `git+file://${clone}`;
}

const hasGit = findOnPath('git') !== undefined;
const sources = { 'a tarball': tarball, ...(hasGit && { git: async () => ['--install-links', await gitUrl()] }) };

describe.for(Object.entries(sources))('installed from %s', ([, source]) => {
  const prefix = tempDir();
  beforeAll(async () => void (await install(prefix, ...(await source()))), INSTALL_TIMEOUT_MS);

  test('it moves slots, cuts over and back, backs up and restores, and serves its page', async () => {
    const [cluster, target] = await Promise.all([startCluster(), startRedis()]);
    const spawn = (...args) =>
      spawnCli(args, { program: join(prefix, 'bin/codis-admin'), env: cluster.env, cwd: tempDir() });
    const cli = async (...args) => succeeded(await spawn(...args).done);
    await loadMixedKeys(cluster.proxies[0], 300);
    const keys = await snapshot(cluster);
    await cli('slot-migrate', '--slots', '0-511', '--target', 2);
    expect((await cluster.topology()).slots[511]).toMatchObject({ group_id: 2, action: {} });
    await expectKeysInPlace(cluster, keys);

    await cli('cutover', 'run', target.address, '--switch', '--forward', target.address, ...PATIENT);
    await cluster.proxies[0].client().set('after', 'the switch');
    expect(await target.client().get('after')).toBe('the switch');
    await cli('cutover', 'undo', '--yes', ...PATIENT);
    await expectKeysInPlace(cluster, keys.set('0/after', 'string ["the switch"]'));

    const file = join(tempDir(), 'backup.gz');
    await cli('backup', 'create', file, ...PATIENT);
    for (const server of cluster.servers) await server.client().flushall();
    await cli('backup', 'restore', file);
    await expectKeysInPlace(cluster, keys);

    const serve = await startServe({ spawn }, '--read-only');
    const page = await serve.ask('/');
    const assets = [...page.text.matchAll(/(?:src|href)="\/?([^":]+\.(?:js|css))"/g)].map(([, path]) => `/${path}`);
    expect(assets).toContainEqual(expect.stringMatching(/\.js$/));
    for (const path of ['/', '/metrics', ...assets]) expect((await serve.ask(path)).status, path).toBe(200);
    serve.kill();
    await serve.done;
    await cluster.stop();
  });

  test('it has only the files that it needs', () => {
    const installed = join(prefix, 'lib/node_modules/codis-admin');
    const wanted = [
      'CHANGELOG.md',
      'LICENSE',
      'README.md',
      'README.zh-CN.md',
      'contrib',
      'dist',
      'docs',
      'man',
      'node_modules',
      'package.json',
    ];
    expect(readdirSync(installed).sort()).toEqual(wanted.filter((name) => existsSync(join(projectRoot, name))));
    expect(readdirSync(join(installed, 'dist')).sort()).toEqual(['bin', 'page', 'src']);
    expect(readdirSync(join(installed, 'node_modules'))).not.toContain('typescript');
  });

  test.runIf(findOnPath('mandb') && existsSync(join(projectRoot, 'man')))('man finds its page', async () => {
    const { stdout } = await run('man', ['codis-admin'], { env: { MANPATH: join(prefix, 'share/man') } });
    expect(stdout).toContain('slot-migrate');
  });
});

test.runIf(hasGit)(
  'an install from git that would leave a dangling link fails, and names the flag',
  { timeout: INSTALL_TIMEOUT_MS },
  async () => {
    await expect(install(tempDir(), await gitUrl())).rejects.toThrow('--global --install-links URL');
  },
);

test.for(['18.20.5', '20.14.0', '21.7.3', '22.1.0'])('Node %s gets a one-line message', async (version) => {
  const pretend = `Object.defineProperty(process.versions,'node',{value:'${version}'})`;
  const result = await runCli(['--version'], { env: { NODE_OPTIONS: `--import=data:text/javascript,${pretend}` } });
  expect(result).toMatchObject({
    code: 1,
    stdout: '',
    stderr: `error: codis-admin needs Node 20.15+ or 22.2+, but this is Node ${version}\n`,
  });
});
