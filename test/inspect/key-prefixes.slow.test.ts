import { beforeAll, describe, expect, test } from 'vitest';
import { type Cluster, type ServerKind, startCluster, succeeded } from '../support/index.js';
import { HALVES, times } from './arrange.js';

describe.each<ServerKind>(['codis', 'redis'])('looking inside %s', (servers) => {
  let cluster: Cluster;
  const key = async (...args) => succeeded(await cluster.cli('key', ...args, '--json')).json;

  beforeAll(async () => {
    cluster = await startCluster({ servers, coordinator: 'filesystem', assign: HALVES });
    const [proxy] = cluster.proxies;
    await Promise.all([
      ...times(3000, (n) => proxy.client().set(`session:${n % 2 ? 'web' : 'app'}:${n}`, 'v', 'EX', 86_400 * 3)),
      ...times(1000, (n) => proxy.client(3).hset(`user:${n}`, 'bio', 'x'.repeat(2000))),
      proxy.client().set('session:stuck', 'x'.repeat(500)),
      proxy.client().set('bare', 'v'),
      proxy.client().set(Buffer.from('\xff\x1b:1', 'latin1'), 'v'),
    ]);
    await proxy.client().pexpireat('bare', '9223372036854775807');
  });

  test('key prefixes adds up every group and database, by depth', async () => {
    const report = await key('prefixes');
    expect(report).toMatchObject({ keys: 4003, exact: true });
    expect(report.prefixes.slice(0, 2)).toMatchObject([
      { prefix: 'user:', keys: 1000, withoutTtl: 1, types: { hash: 1000 }, keysError: 0 },
      { prefix: 'session:', keys: 3001, keysWithoutTtl: 1 },
    ]);
    const deeper = await key('prefixes', '--depth', 2, '--top', 3);
    expect(deeper.prefixes.map(({ prefix }) => prefix).sort()).toEqual(['session:app:', 'session:web:', 'user:']);
    expect(deeper.others).toMatchObject({ prefixes: 3, keys: 3 });
    expect((await cluster.cli('key', 'prefixes')).stdout).toMatch(/string +"\\xff\\x1b:"$/m);
  });

  test('key prefixes states the error of a sample', async () => {
    const { prefixes, sampled, exact } = await key('prefixes', '--depth', 2, '--sample', 800);
    expect([exact, sampled < 1500]).toEqual([false, true]);
    const web = prefixes.find(({ prefix }) => prefix === 'session:web:');
    expect(web.keysError).toBeGreaterThan(50);
    expect(web.keysError).toBeLessThan(150);
    // Five standard errors, since the server's hash seed is not ours to fix.
    expect(Math.abs(web.keys - 1500)).toBeLessThan(2.5 * web.keysError);
    expect((await cluster.cli('key', 'prefixes', '--sample', 800)).stdout).toMatch(
      /±\d+%.*The servers count about.*95% confidence/s,
    );
  });

  test('key prefixes finds a few huge keys that its sample misses, and counts each once', async () => {
    const client = cluster.proxies[0]!.client();
    const huge = times(6, (n) => `video${n}:1`);
    await Promise.all(huge.map((name) => client.set(name, 'x'.repeat(2_000_000))));
    const [report, big] = [await key('prefixes', '--sample', 200), await key('big')];
    await client.del(...huge);
    const videos = report.prefixes.filter(({ prefix }) => prefix.startsWith('video'));
    expect(videos.map(({ keys }) => keys)).toEqual([1, 1, 1, 1, 1, 1]);
    expect(report.bytes / big.types.reduce((total, { bytes }) => total + bytes, 0)).toBeCloseTo(1, 1);
    expect(report.serverBytes).toBeGreaterThan(12_000_000);
    expect(report.unexplainedBytes).toBe(Math.max(0, report.serverBytes - report.bytes));
  });

  test('key big keeps to a pattern, and to keys that never expire', async () => {
    expect((await key('big', '--match', 'session:*', '--no-ttl')).keys).toMatchObject([
      { key: 'session:stuck', ttlMs: null },
    ]);
    expect((await key('big', '--match', 'session:w*', '--slots', '0-1023')).types).toMatchObject([{ keys: 1500 }]);
    expect((await cluster.cli('key', 'big', '--match', 'session:web:1')).stdout).toMatch(/TTL.*\n.* 3d /);
    expect((await cluster.cli('key', 'big', '--match', 'bare')).stdout).toContain('>100y');
  });
});
