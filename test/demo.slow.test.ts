import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { existsSync } from 'node:fs';
import { expect, test } from 'vitest';
import { cleanEnv, onCleanup, projectRoot, runInProcess, succeeded, waitFor } from './support/index.js';

test("the demo's cluster outlives its serve, and goes when the demo is stopped", async () => {
  const options = { cwd: projectRoot, env: cleanEnv({}) };
  execFileSync(process.execPath, ['node_modules/typescript/bin/tsc', '--noCheck', '--project', 'scripts'], options);
  const demo = spawn(process.execPath, ['build/scripts/demo-serve.js'], options);
  const ended = once(demo, 'close');
  onCleanup(() => void demo.kill());
  let output = '';
  demo.stdout.on('data', (chunk) => (output += chunk));

  const [, folder, pid] = await waitFor(() => /CODIS_FILESYSTEM=(\S+).*kill (\d+)\n/s.exec(output));
  const [, url, token] = /The page: +(\S+)\nThe token: +(\S+)/.exec(output)!;
  const signIn = { method: 'POST', headers: { 'Content-Type': 'application/json' }, body: JSON.stringify({ token }) };
  expect((await fetch(`${url}api/page/session`, signIn)).status).toBe(200);
  process.kill(Number(pid));
  await waitFor(() => output.includes('serve has ended'));
  const status = await runInProcess(['server', 'list', '--filesystem', folder!, '--product', 'orders', '--json']);
  expect(succeeded(status).json.servers.map(({ state }) => state)).toEqual(Array(8).fill('ok'));

  demo.kill('SIGINT');
  expect(await ended).toEqual([0, null]);
  await expect.poll(() => existsSync(folder!)).toBe(false);
});
