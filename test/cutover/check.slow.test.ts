/** `cutover check`, and `cutover verify` on a copy that something else made. */
import { afterEach, beforeAll, describe, expect, it } from 'vitest';
import { type Cluster, keyInSlot, reservePort, startRedis, succeeded } from '../support/index.js';
import { failure, loadFirstDatabase, PATIENT, startProduct } from './support.js';
import { managedUrl, startTargetCluster, type TargetCluster, targetSnapshot } from './targets.js';

let cluster: Cluster;
let target: TargetCluster;

beforeAll(async () => {
  [cluster, target] = await Promise.all([startProduct({ servers: 'redis' }), startTargetCluster({ replicas: 0 })]);
  await loadFirstDatabase(cluster, 1100);
});
afterEach(() => target.flush());

const codis = (db = 0) => cluster.proxies[0]!.client(db);

async function check(url: string, ...flags: (string | number)[]) {
  const { code, json } = await cluster.cli('cutover', 'check', url, '--json', ...flags);
  const problems = json.findings.filter(({ severity }: any) => severity === 'problem').map((each: any) => each.code);
  expect(code).toBe(problems.length > 0 ? 5 : 0);
  return { problems, finding: (wanted: string) => json.findings.find((each: any) => each.code === wanted) };
}

describe('cutover check', () => {
  it('warns of what would break in the applications, with counts and examples, and leaves nothing behind', async () => {
    const client = cluster.proxies[0]!.connect();
    await Promise.all([client.mget('a', 'b'), client.mget('a', 'c'), client.eval('return 1', 1, 'a')]);
    // A proxy adds a quiet client's calls to its counts when the client leaves.
    client.disconnect();
    await target.client().set('theirs', 1);
    await expect
      .poll(async () => (await check(target.url)).finding('cross-slot-commands')?.message)
      .toContain('MGET (2 calls)');
    const { problems, finding } = await check(target.url);
    expect(problems).toEqual([]);
    expect(finding('empty-tags')).toMatchObject({ count: 2, examples: expect.arrayContaining(['key:{}:1']) });
    expect(finding('scripts-used')).toMatchObject({ count: 1 });
    expect(finding('target-not-empty')).toMatchObject({ count: 1, examples: ['theirs'] });
    expect([...(await targetSnapshot(target)).keys()]).toEqual(['0/theirs']);
  });

  it('finds keys outside database 0, and copies another database only when told to', async () => {
    await codis(3).set('elsewhere', 'three');
    expect((await check(target.url)).finding('other-databases')).toMatchObject({
      severity: 'problem',
      count: 1,
      examples: ['elsewhere'],
    });
    expect(failure(await cluster.cli('cutover', 'run', target.url, '--json'))).toEqual([3, 'other-databases']);
    expect((await check(target.url, '--database', 0)).problems).toEqual([]);
    succeeded(await cluster.cli('cutover', 'run', target.url, '--database', 3, '--switch', ...PATIENT));
    expect(await targetSnapshot(target)).toEqual(new Map([['0/elsewhere', 'string ["three"]']]));
    succeeded(await cluster.cli('cutover', 'verify', target.url, '--database', 3));
    succeeded(await cluster.cli('cutover', 'undo', '--discard-writes', '--yes'));
    await codis(3).del('elsewhere');
  });

  it('names what would stop the copy', async () => {
    const [full, readOnly, lone] = await Promise.all([
      startRedis({ args: ['--maxmemory', '1mb'] }),
      startRedis({ args: ['--rename-command', 'PEXPIREAT', ''] }),
      startRedis({ args: ['--cluster-enabled', 'yes', '--cluster-port', `${await reservePort()}`] }),
    ]);
    expect((await check(full.address)).problems).toContain('target-full');
    expect((await check(readOnly.address)).finding('redis-error').message).toContain('PEXPIREAT');
    expect((await check(lone.address)).problems).toEqual(['slots-uncovered']);
    expect((await check(cluster.servers[0]!.address)).problems).toEqual(['target-is-codis']);
    expect((await check(target.url, '--forward', target.nodes[0]!.address)).problems).toEqual(['forward-unusable']);
    expect((await check(managedUrl(full.address))).problems).toEqual(['auth-failed']);
    await full.kill();
    expect((await check(full.address)).problems).toEqual(['server-unreachable']);
  });
});

describe('cutover verify', () => {
  const verify = (url = target.url) => cluster.cli('cutover', 'verify', url, '--json');

  it("accepts another tool's copy, and then finds each kind of difference", async () => {
    for (const server of cluster.servers) {
      for (const key of await server.client().keysBuffer('*')) {
        const [dump, ttl] = await Promise.all([
          server.client().dumpBuffer(key),
          server.client().call('PEXPIRETIME', key),
        ]);
        await target.client().restore(key, Math.max(0, Number(ttl)), dump, 'ABSTTL');
      }
    }
    // The same members in another encoding.
    await target.client().multi().hset('key:10', 'long', 'x'.repeat(500)).hdel('key:10', 'long').exec();
    expect(succeeded(await verify()).json).toMatchObject({
      compared: 1100,
      missing: 0,
      extra: 0,
      different: 0,
      examples: [],
    });

    const copy = target.client();
    await Promise.all([
      copy.del('key:6'),
      copy.set('more', 1),
      copy.append('key:8', '!'),
      copy.persist('key:7'),
      copy.expire('key:9', 500),
      copy.sadd('key:2', 'z'),
      copy.set('key:3', 1),
    ]);
    const { code, json } = await verify();
    expect([code, json]).toMatchObject([5, { compared: 1100, missing: 1, extra: 1, different: 5 }]);
    expect(Object.fromEntries(json.examples.map((each: any) => [each.key, each.in ?? each.kind]))).toEqual({
      'key:6': 'missing',
      more: 'extra',
      'key:8': 'value',
      'key:7': 'ttl',
      'key:9': 'ttl',
      'key:2': 'value',
      'key:3': 'type',
    });
  });

  it('tells a key that both sides keep changing from one that has stopped following, and passes neither', async () => {
    const [product, copy] = await Promise.all([startProduct({ servers: 'redis', proxies: 0 }), startRedis()]);
    const [source, key] = [product.servers[0]!.client(), keyInSlot(0)];
    let [isWriting, isFollowing] = [true, true];
    await Promise.all([source.set(key, 1), copy.client().set(key, 0)]);
    const writer = (async () => {
      while (isWriting) {
        const count = await source.incr(key);
        if (isFollowing) await copy.client().set(key, -count);
        await new Promise((resolve) => setTimeout(resolve, 5));
      }
    })();
    const compare = () => product.cli('cutover', 'verify', copy.address, '--json');

    // What could not be compared is not verified.
    expect(await compare()).toMatchObject({ code: 5, json: { different: 0, changing: 1 } });
    isFollowing = false;
    expect(await compare()).toMatchObject({ code: 5, json: { different: 1, changing: 0 } });
    isWriting = false;
    await writer;
  });
});
