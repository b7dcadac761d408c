/** The requests behind the page's actions, and their guards. */
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { request } from 'node:https';
import { PassThrough } from 'node:stream';
import { json } from 'node:stream/consumers';
import { setTimeout } from 'node:timers/promises';
import { beforeAll, expect, test } from 'vitest';
import { withSession } from '../../src/commands/session.js';
import { runJob } from '../../src/product/job.js';
import { Terminal } from '../../src/terminal/terminal.js';
import { makeCertificates } from '../cutover/targets.js';
import {
  type Cluster,
  expectKeysInPlace,
  loadMixedKeys,
  type Serve,
  snapshot,
  startCluster,
  startCodisServer,
  startDashboard,
  startServe,
  succeeded,
  tokenFile,
  waitFor,
} from '../support/index.js';
import { EVEN, history, metric, post, TOKEN } from './support.js';

const PASSWORD = 'the-product-password';
let cluster: Cluster;
let serve: Serve;

beforeAll(async () => {
  cluster = await startCluster({ coordinator: 'filesystem', assign: EVEN, auth: PASSWORD });
  await loadMixedKeys(cluster.proxies[0]!, 2000);
  serve = await serveWithToken();
});

const serveWithToken = (...args: string[]) => startServe(cluster, '--token-file', tokenFile(`${TOKEN}\n`), ...args);
const moveStatus = async () => (await cluster.cli('move', 'status', '--json')).json;

async function signIn(to = serve) {
  const headers = { 'Codis-Session': (await post(to, 'session', { token: TOKEN })).json.session };
  const preview = (action: string, values = {}) => post(to, 'previews', { action, values }, headers);
  const confirm = (id: string, reason = 'a test') => post(to, 'jobs', { preview: id, reason }, headers);
  const job = async (id: string) => (await to.ask('/api/page/jobs', { headers })).json.find((each) => each.id === id);
  const ended = (id: string) => waitFor(() => job(id).then((it) => !/checking|running/.test(it.state) && it));
  const start = async (action: string, values = {}): Promise<string> => {
    const { json } = await preview(action, values);
    expect(await confirm(json.id), JSON.stringify(json)).toMatchObject({ status: 202 });
    return json.id;
  };
  return { headers, preview, confirm, ended, start };
}

test('without a token file, nothing signs in or acts', async () => {
  const reader = await startServe(cluster);
  expect((await reader.ask('/api/page/view')).json.acts).toBe(false);
  for (const path of ['session', 'previews', 'jobs']) {
    expect((await post(reader, path, { token: TOKEN })).status).toBeGreaterThanOrEqual(400);
  }
  reader.kill('SIGTERM');
});

test('refuses to start on a short token, a missing file, or flags that contradict', async () => {
  for (const [args, message] of [
    [['--token-file', tokenFile('short-secret')], 'shorter than 16'],
    [['--token-file', TOKEN], 'cannot read the file of --token-file'],
    [['--token-file', tokenFile(TOKEN), '--read-only'], 'does not go with --read-only'],
    [['--tls-cert', tokenFile(TOKEN)], 'go together'],
    [['--tls-cert', tokenFile(TOKEN), '--tls-key', tokenFile(TOKEN)], 'not a certificate'],
  ] as const) {
    const { code, stderr } = await cluster.cli('serve', '--listen', '127.0.0.1:0', ...args);
    expect([code, stderr]).toEqual([2, expect.stringContaining(message)]);
    expect(stderr).not.toMatch(new RegExp(`short-secret|${TOKEN}`));
  }
});

test('takes only the listed actions, from its own page, in a session', async () => {
  const { headers, preview, confirm } = await signIn();
  const body = { action: 'group-add', values: { group: '7' } };
  expect((await post(serve, 'previews', body)).status).toBe(401);
  expect((await post(serve, 'previews', body, { 'Codis-Session': TOKEN })).status).toBe(401);
  expect((await serve.ask('/api/page/jobs')).status).toBe(401);
  expect((await post(serve, 'previews', body, { ...headers, Origin: 'http://other.example' })).status).toBe(403);
  expect((await post(serve, 'previews', body, { ...headers, 'X-Forwarded-For': '192.0.2.9' })).status).toBe(403);
  expect((await post(serve, 'previews', body, { ...headers, 'Content-Type': 'text/plain' })).status).toBe(400);
  expect((await preview('group-remove', { group: '1' })).status).toBe(400);
  expect((await preview('group-add', { group: '7', config: 'dashboard.toml' })).status).toBe(400);
  expect((await confirm('no preview')).json.error.code).toBe('preview-expired');
  const { id } = (await preview(body.action, body.values)).json;
  expect((await confirm(id, ' ')).json.error.message).toContain('a reason is needed');
  expect((await confirm(id, `oops ${TOKEN}`)).json.error.message).toBe('a field holds the token');
  await serve.ask('/api/page/session', { method: 'DELETE', headers });
  expect((await confirm(id)).status).toBe(401);
  expect((await cluster.topology()).groups).toHaveLength(2);
});

test('wrong tokens are limited, which shuts out nobody who has signed in, and no log has a token', async () => {
  const own = await serveWithToken();
  const { start, ended } = await signIn(own);
  const guesses = await Promise.all(Array.from({ length: 30 }, () => post(own, 'session', { token: `${TOKEN}!` })));
  expect(new Set(guesses.map(({ status }) => status))).toEqual(new Set([401, 429]));
  expect((await ended(await start('group-add', { group: '3' }))).state).toBe('done');
  own.kill('SIGTERM');
  const { stdout, stderr } = await own.done;
  expect(stderr).toMatch(/a wrong token came from 127.0.0.1.*confirmed by page\[127.0.0.1\]: group add 3/s);
  expect(stdout + stderr).not.toContain(TOKEN);
});

test('speaks TLS and plain HTTP on one port, and takes a token for another host name only by TLS', async () => {
  const { cert, key } = makeCertificates();
  const own = await serveWithToken('--tls-cert', cert, '--tls-key', key, '--allow-host', 'codis.example');
  const headers = { Host: 'codis.example', 'Content-Type': 'application/json' };
  const secure = request(`${own.url}api/page/session`, {
    method: 'POST',
    ca: readFileSync(cert),
    servername: '',
    headers,
  });
  const [reply] = await once(secure.end(JSON.stringify({ token: TOKEN })), 'response');
  expect(await json(reply)).toEqual({ session: expect.any(String) });
  expect((await post(own, 'session', { token: TOKEN }, headers)).json.error.code).toBe('insecure-connection');
  expect((await own.ask('/healthz')).text).toBe('ok\n');
  own.kill('SIGTERM');
  expect((await own.done).code).toBe(143);
});

test("a preview is the command's dry run, and what the command refuses is refused", async () => {
  const { preview } = await signIn();
  const { command, forecast, changes } = (await preview('slot-migrate', { slots: '0-99', target: '2' })).json;
  expect(changes).toEqual(['move 100 slots (0-99) from group 1 to group 2']);
  const { estimate } = succeeded(await cluster.cli(...command.split(' ').slice(1), '--dry-run', '--json')).json;
  expect(forecast).toMatchObject({ keys: estimate.keys, waves: estimate.waves });
  expect(command).not.toContain(PASSWORD);

  const full = await startCodisServer({ password: PASSWORD });
  await full.client().set('precious', 'data');
  expect((await preview('server-add', { address: full.address, group: '1' })).json.error.code).toBe('server-has-data');
});

test('does nothing once the cluster has changed, and runs a repeated confirmation once', async () => {
  const { preview, confirm, ended } = await signIn();
  const old = (await preview('slot-migrate', { slots: '0-3', target: '2' })).json.id;
  succeeded(await cluster.cli('slot-migrate', '--slots', '500', '--target', 2));
  await confirm(old);
  expect((await ended(old)).state).toBe('stale');
  expect((await cluster.topology()).slots[0]!.group_id).toBe(1);

  const { id } = (await preview('slot-migrate', { slots: '0-3', target: '2' })).json;
  await Promise.all([confirm(id, `once, ${PASSWORD}`), confirm(id, `once, ${PASSWORD}`)]);
  expect((await ended(id)).state).toBe('done');
  const entries = (await history(cluster)).filter(({ user }) => user === 'page[127.0.0.1]');
  expect(entries.filter(({ reason }) => reason === 'once, ***')).toMatchObject([{ exitCode: 0 }]);
});

test('shows other work by its own name, and can pause and stop a deletion but not resume it', async () => {
  const io: any = { argv: ['key', 'delete'], env: cluster.env, signal: new AbortController().signal };
  const terminal = new Terminal({ ...io, stderr: new PassThrough() }, { quiet: true });
  const work = withSession(terminal, {}, async (session) =>
    runJob(await session.cluster(), { kind: 'key-delete', pacing: {} }, async ({ meter, signal }) => {
      for (; ; await setTimeout(50)) await meter.checkpoint(signal);
    }),
  ).catch((error) => error.kind);
  const shown = async () => (await serve.ask('/api/page/view')).json.cluster;
  await expect.poll(shown).toMatchObject({ moveTitle: 'Deletion', movePairs: [] });
  expect(await metric(serve, 'codis_move_info{kind="key-delete"}')).toBe(1);
  const { start, ended, preview } = await signIn();
  expect(await ended(await start('move-pause'))).toMatchObject({ state: 'done', changes: ['pause the deletion'] });
  await expect.poll(shown).toMatchObject({ moveActions: ['move-pace', 'move-stop'] });
  expect((await preview('move-resume')).json.error.message).toBe('the page does not resume the deletion');
  expect((await ended(await start('move-stop'))).state).toBe('done');
  expect(await work).toBe('interrupted');
});

test('a move stops at a safe point with serve, goes on if serve is killed, and loses nothing', async () => {
  const before = await snapshot(cluster);
  const first = await serveWithToken();
  await (await signIn(first)).start('slot-migrate', { slots: '100-299', target: '2', rate: '2' });
  await waitFor(async () => (await moveStatus()).state === 'running');
  first.kill('SIGTERM');
  expect((await first.done).code).toBe(143);
  expect((await moveStatus()).state).toBe('interrupted');
  expect((await cluster.proxies[0]!.routes()).filter(({ locked }) => locked)).toEqual([]);

  const second = await serveWithToken();
  await (await signIn(second)).start('move-resume');
  await waitFor(async () => (await moveStatus()).state === 'running');
  second.kill('SIGKILL');
  succeeded(await cluster.cli('move', 'pace', '--rate', 'none'));
  await expect
    .poll(async () => (await history(cluster)).find(({ command }) => /move resume/.test(command)).exitCode)
    .toBe(0);
  await expectKeysInPlace(cluster, before);
});

test('the fix of an unfinished move has a forecast, and finishes it', async () => {
  const move = cluster.spawn('slot-migrate', '--slots', '300-399', '--target', 2, '--rate', 1);
  await waitFor(async () => (await serve.ask('/api/page/view')).json.cluster.movePairs[0]?.slots === '300-399');
  move.kill('SIGTERM');
  await move.done;
  const { start, ended } = await signIn();
  expect((await ended(await start('move-pace', { rate: 'none' }))).state).toBe('done');
  expect(await ended(await start('fix', { finding: 'move-unfinished' }))).toMatchObject({
    state: 'done',
    movesSlots: true,
    changes: ['move 100 slots (300-399) from group 1 to group 2'],
  });
  expect((await moveStatus()).state).toBe('none');
});

test('acts beside a dashboard', async () => {
  const before = await snapshot(cluster);
  await startDashboard({ coordinator: cluster.coordinator, product: cluster.product, auth: PASSWORD });
  const { start, ended } = await signIn();
  expect(await ended(await start('group-add', { group: '9' }))).toMatchObject({ state: 'done', error: null });
  const moved = await ended(await start('slot-migrate', { slots: '1020-1023', target: '1' }));
  expect(moved).toMatchObject({ state: 'done', error: null });
  await expectKeysInPlace(cluster, before);
});
