import { counted } from '../model/quantities.js';
import type { Cluster } from '../product/cluster.js';
import { changeKeys } from './change.js';
import type { ChangeRequest, ChangeResult } from './change.js';
import { expireOnServer, expireThroughProxy } from './ttls.js';
import type { Expiry } from './ttls.js';
import { describeExpiry, describeMatch } from './wording.js';

export async function expireKeys(
  cluster: Cluster,
  request: ChangeRequest & Expiry,
): Promise<ChangeResult & { expired: number }> {
  let expired = 0;
  const result = await changeKeys(cluster, request, {
    phase: 'expire',
    intent: `give the keys that match ${describeMatch(request)} ${describeExpiry(request)}`,
    get count() {
      return expired;
    },
    describeDone: (mayCountTooFew) => `${counted(expired, 'key')} given a TTL${mayCountTooFew ? ', or more' : ''}`,
    async apply({ server, proxy, database, keys }) {
      const count = await (proxy ? expireThroughProxy : expireOnServer)(proxy ?? server, database, keys, request);
      expired += count;
    },
  });
  return { expired, ...result };
}
