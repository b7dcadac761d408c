/** What `status`, `check`, the metrics and the page say of an ensemble of three, as its members go. */
import { afterEach, expect, test } from 'vitest';
import { metric } from '../serve/support.js';
import {
  chromiumPath,
  hasRealCodis,
  runInProcess,
  startBrowser,
  startCluster,
  startDashboard,
  startEnsemble,
  startServe,
  stopAll,
  succeeded,
} from '../support/index.js';
import { codes } from './support.js';

afterEach(stopAll);

const states = ({ coordinator }: any): string[] => coordinator.members.map(({ state }: any) => state);

test.each(['zookeeper', 'etcd'] as const)('%s: one member down is a warning, and two are a problem', async (kind) => {
  const { members, coordinator } = await startEnsemble(kind);
  const cluster = await startCluster({ coordinator, servers: 'redis', groups: 1 });
  const serve = await startServe(cluster, '--interval', '200ms');
  const page = chromiumPath ? await (await startBrowser()).newPage() : undefined;
  await page?.goto(serve.url);
  const pageShows = async (selector: string, text: RegExp) =>
    page && expect.poll(() => page.locator(selector).innerText()).toMatch(text);
  const status = async () => (await cluster.cli('status', '--json')).json;
  const ofMember = (name: string, address: string) =>
    metric(serve, `codis_coordinator_member_${name}{member="${address}"}`);
  const roles = async () => (await status()).coordinator.members.map(({ role }: any) => role);

  await expect.poll(async () => (await roles()).sort()).toEqual(['follower', 'follower', 'leader']);
  const leader = members[(await roles()).indexOf('leader')]!;
  const [second, last] = members.filter((member) => member !== leader);
  for (const command of ['status', 'check'])
    expect(succeeded(await cluster.cli(command)).stdout).toMatch(new RegExp(`${leader.address} leader [\\d.]+ms`));
  await expect
    .poll(() => metric(serve, `codis_coordinator_member_role{member="${leader.address}",role="leader"}`))
    .toBe(1);
  await expect.poll(() => ofMember('latency_seconds', leader.address)).toBeGreaterThan(0);
  await pageShows('#coordinator', new RegExp(`${leader.address}.*?up\\s+leader\\s+[\\d.]+ ms`, 's'));

  await leader.kill();
  await expect
    .poll(async () => (await status()).findings?.filter(({ code }: any) => /^coordinator/.test(code)))
    .toMatchObject([{ code: 'coordinator-member-down', severity: 'warning', address: leader.address }]);
  expect(codes(succeeded(await cluster.cli('check', '--json')), 'warning')).toContain('coordinator-member-down');
  await expect.poll(() => ofMember('up', leader.address)).toBe(0);
  await expect.poll(() => metric(serve, 'codis_coordinator_quorum')).toBe(1);
  await pageShows('#health', /Healthy, with 2 warnings.*is down/s);

  await second!.kill();
  await expect.poll(async () => states(await status()).sort()).toEqual(['not-serving', 'unreachable', 'unreachable']);
  const [shown, checked, fixed, printed] = await Promise.all([
    cluster.cli('status'),
    cluster.cli('check', '--json'),
    cluster.cli('check', '--fix', '--yes', '--json'),
    cluster.cli('status', '--prometheus'),
  ]);
  expect(shown).toMatchObject({ code: 1, stdout: expect.stringMatching(/degraded.*has no quorum.*NOT SERVING/s) });
  for (const result of [checked, fixed]) expect([result.code, codes(result)]).toEqual([5, ['coordinator-no-quorum']]);
  expect(printed.stdout).toMatch(/\ncodis_up 0\n.*\ncodis_coordinator_quorum 0\n/s);
  await expect.poll(() => metric(serve, 'codis_coordinator_quorum')).toBe(0);
  expect([await metric(serve, 'codis_up'), await ofMember('up', last!.address)]).toEqual([0, 0]);
  await pageShows('#health', /The coordinator has no quorum/);
  await pageShows('#coordinator', /not serving/);
  if (process.env.SCREENSHOTS)
    await page?.screenshot({ path: `${process.env.SCREENSHOTS}/${kind}.png`, fullPage: true });

  await Promise.all([leader.restart(), second!.restart()]);
  await expect.poll(async () => states(await status())).toEqual(['up', 'up', 'up']);
  await pageShows('#health', /Healthy, with 1 warning/);
});

test('with no member at the address, the error stays that of a coordinator that cannot be reached', async () => {
  const { members, coordinator } = await startEnsemble('etcd');
  await Promise.all(members.map((member) => member.kill()));
  const result = await runInProcess(['check', '--json', '--etcd', coordinator.address, '--product', 'orders']);
  expect(result).toMatchObject({ code: 1, json: { error: { code: 'coordinator-lost' } } });
});

// The stand-in has only the filesystem coordinator.
test.runIf(hasRealCodis)("with only --dashboard, the members are those of the dashboard's config", async () => {
  const { members, coordinator } = await startEnsemble('zookeeper');
  const cluster = await startCluster({ coordinator, groups: 1 });
  const dashboard = await startDashboard(cluster);
  const check = () => runInProcess(['check', '--json', '--dashboard', dashboard.address, '--timeout', '3s']);
  expect(states(succeeded(await check()).json)).toEqual(['up', 'up', 'up']);
  await Promise.all(members.slice(1).map((member) => member.kill()));
  await expect.poll(async () => (await check()).json.findings?.[0]?.code).toBe('coordinator-no-quorum');
});
