/** A short-lived key of our own, to test a transfer with. */
import { randomUUID } from 'node:crypto';
import { isReplyError } from '../clients/redis.js';
import type { RedisConnection } from '../clients/redis.js';
import { deleteOwnKey } from '../deletion/own-keys.js';
import { OWN_KEY_PREFIX } from '../model/keys.js';
import type { Move } from '../model/topology.js';

export interface ProbeKey {
  readonly key: Buffer;
  /** Undefined if the source takes no writes. A full source is a good reason to move, so that is no error. */
  readonly value: string | undefined;
}

/** Plants a key of our own on the source, for `send` to transfer, and deletes it from both servers afterwards. */
export async function withProbeKey<T>(
  groups: Pick<Move, 'source' | 'target'>,
  { source, target, timeoutMs }: { source: RedisConnection; target: RedisConnection; timeoutMs: number },
  send: (probe: ProbeKey) => Promise<T>,
): Promise<T> {
  const unique = randomUUID();
  // A name of its own, so that two runs at once do not take each other's. What a killed run leaves expires.
  const key = Buffer.from(`${OWN_KEY_PREFIX}probe:${groups.source}:${groups.target}:${unique}`);
  const value = await source.call(['SET', key, unique, 'PX', 3 * timeoutMs]).then(
    () => unique,
    (error: unknown) => {
      if (isReplyError(error, /^(OOM|MISCONF)/)) return undefined;
      throw error;
    },
  );
  const result = await send({ key, value });
  await Promise.allSettled([deleteOwnKey(source, key), deleteOwnKey(target, key)]);
  return result;
}
