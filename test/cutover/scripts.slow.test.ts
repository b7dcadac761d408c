import { createHash } from 'node:crypto';
import { expect, it } from 'vitest';
import { addReplica } from '../replication/support.js';
import { hasRealCodis, keyInSlot, succeeded } from '../support/index.js';
import { follow, startProduct } from './support.js';
import { startTargetCluster } from './targets.js';

const scriptOf = (name: string) => {
  const text = `return redis.call('INCR', KEYS[1]) -- ${name}`;
  return { text, sha: createHash('sha1').update(text).digest('hex') };
};

// Redis 7, which is behind the stand-in, replicates only a script's effects.
it.runIf(hasRealCodis)(
  'the switch loads the scripts that were seen on every master, and names the others',
  async () => {
    const [cluster, target] = await Promise.all([startProduct(), startTargetCluster({ replicas: 0 })]);
    await addReplica(cluster, 'codis', 2);
    const [sent, cached, hidden] = [scriptOf('sent'), scriptOf('cached'), scriptOf('hidden')];
    const [codis, key] = [cluster.proxies[0]!.client(), keyInSlot(1000)];
    // A master sends a script's text in place of its SHA1 only once.
    for (const { text } of [cached, hidden]) await codis.eval(text, 1, key);
    await codis.evalsha(hidden.sha, 1, key);
    const run = await follow(cluster, target.url);
    await codis.eval(sent.text, 1, keyInSlot(1));
    for (const { sha } of [cached, hidden]) await codis.evalsha(sha, 1, key);

    succeeded(await cluster.cli('cutover', 'switch'));
    expect(succeeded(await run.done).stderr).toContain(`lacks 1 script that clients ran, such as ${hidden.sha};`);
    for (const node of target.nodes)
      expect(await node.client().script('EXISTS', sent.sha, cached.sha, hidden.sha)).toEqual([1, 1, 0]);
  },
);
