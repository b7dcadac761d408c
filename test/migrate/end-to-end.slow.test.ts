import { describe, expect, it } from 'vitest';
import { formatSlots } from '../../src/model/slots.js';
import { slotsOwnedBy } from '../../src/model/topology.js';
import {
  expectKeysInPlace,
  hasRealCodis,
  hasValkey,
  loadMixedKeys,
  snapshot,
  startCluster,
  startTraffic,
  succeeded,
} from '../support/index.js';

// The stand-ins are too slow for the full size.
const KEYS = hasRealCodis ? 100_000 : 10_000;

describe('half the slots move behind two proxies under traffic', () => {
  it.for([
    { servers: 'codis', method: 'auto', keys: KEYS, auth: '', scripts: true, says: /^$/ },
    { servers: 'codis', method: 'semi-async', keys: KEYS / 5, auth: '', scripts: false, says: /semi-async method/ },
    { servers: 'codis', method: 'sync', keys: KEYS / 5, auth: 's3cret', scripts: true, says: /the sync method/ },
    { servers: 'redis', method: 'auto', keys: KEYS, auth: '', scripts: true, says: /^$/ },
    { servers: 'redis', method: 'auto', keys: KEYS / 5, auth: 's3cret', scripts: false, says: /^$/ },
    { servers: 'valkey', method: 'auto', keys: KEYS / 5, auth: 's3cret', scripts: true, says: /^$/ },
  ] as const)(
    'on $servers by $method, password $auth, scripts $scripts',
    async ({ servers, method, keys, auth, scripts, says }, { skip }) => {
      skip(servers === 'valkey' && !hasValkey);
      const cluster = await startCluster({ servers, auth, proxies: 2 });
      await loadMixedKeys(cluster.servers[0], keys, { streams: servers !== 'codis' });
      const before = await snapshot(cluster);
      const traffic = startTraffic(cluster.proxies, { scripts });
      await traffic.progress(200);

      const request = ['slot-migrate', '--from', 0, '--to', 511, '--source', 1, '--target', 2, '--json'];
      const moved = succeeded(await cluster.spawn(...request, '--method', method, '--progress', 'none').done);

      await traffic.progress(200);
      expect(await traffic.stop()).toMatchObject({ wrong: [], errors: [] });
      await expectKeysInPlace(cluster, before);
      expect(moved.stderr).toMatch(says);
      expect(moved.json).toMatchObject({ ok: true, changed: true, moved: { slots: 512 } });
      expect(moved.json.moved.keys).toBeGreaterThan(keys * 0.4);
      const topology = await cluster.topology();
      expect(formatSlots(slotsOwnedBy(topology, 2))).toBe('0-511');
      expect(topology.journal.copies).toEqual([]);
      expect((await cluster.cli(...request)).json).toMatchObject({ ok: true, changed: false });
      await cluster.stop();
    },
  );
});
