/** Tells what answers at the address in a URL, and refuses what no copy can use. */
import { isReplyError } from '../clients/redis.js';
import type { RedisConnection } from '../clients/redis.js';
import { readInfo } from '../clients/server-info.js';
import { messageOf, refused } from '../model/errors.js';

export async function identify(connection: RedisConnection): Promise<'server' | 'cluster'> {
  const { fields } = await readInfo(connection).catch(explainRefusal(connection, 'INFO'));
  if (['redis_mode', 'server_mode'].some((name) => fields.get(name) === 'sentinel')) {
    const masters = [...fields.values()].flatMap((value) => /^name=.*,address=([^,]+)/.exec(value)?.[1] ?? []);
    throw refused('target-is-sentinel', `${connection.address} is a Sentinel, which holds no keys`, {
      hint: `give the URL of the master${masters.length > 0 ? `; this Sentinel watches ${masters.join(', ')}` : ''}`,
    });
  }
  // A proxy may pass INFO on to a server, but none passes TIME.
  await connection.call(['TIME']).catch(explainRefusal(connection, 'TIME'));
  return fields.get('cluster_enabled') === '1' ? 'cluster' : 'server';
}

/** Valkey 9 has `cluster-databases`, which a managed service does not show. It leaves a database selected. */
export function hasSeveralDatabases(connection: RedisConnection): Promise<boolean> {
  return connection.select(1).then(
    () => true,
    (error: unknown) => (isReplyError(error) ? false : Promise.reject(error as Error)),
  );
}

function explainRefusal({ address }: RedisConnection, command: string): (error: unknown) => never {
  return (error) => {
    if (isReplyError(error, /^NOPERM/)) {
      throw refused('command-missing', `the user of ${address} may not run ${command}`, {
        hint: `give it that right, as with ACL SETUSER USER +${command.toLowerCase()}`,
      });
    }
    if (!isReplyError(error, /not allowed|unknown|unsupported|not support/i)) throw error;
    const reply = messageOf((error as Error).cause);
    throw refused('target-is-proxy', `${address} is a proxy, or has ${command} renamed: it says "${reply}"`, {
      hint: 'give the URL of a server or cluster node behind it; for a Codis product, zookeeper://HOST:PORT/PRODUCT',
    });
  };
}
