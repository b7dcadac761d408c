/**
 * Before Redis 5 a master replicates a script's text, which does not say what it wrote. While a feed runs, it is told
 * to replicate the writes. That is undone afterwards, for two reasons:
 * - it stops the server sorting replies such as SMEMBERS inside scripts;
 * - a script that runs in a slot under a semi-async move is then replicated both ways, and without its EXEC. Replicas
 *   apply it twice, and hold back every later write until the next transaction.
 */
import { setTimeout as sleep } from 'node:timers/promises';
import { isReplyError } from '../../remote/redis.js';
import type { Argument, RedisConnection } from '../../remote/redis.js';
import type { Remotes } from '../../remote/remotes.js';
import { readInfo } from '../../remote/server-info.js';
import type { ServerInfo } from '../../remote/server-info.js';
import { FEED_PORT } from './replica-handshake.js';

const EFFECTS = 'DEBUG lua-always-replicate-commands';
/** A master may take a moment to notice that a feed has hung up. */
const HANG_UP_LOOKS = 5;
const LOOK_INTERVAL_MS = 50;

export function replicatesScriptText(info: ServerInfo): boolean {
  return parseInt(info.version) < 5;
}

/** Whether a feed, of this process or another, is attached. */
export function isFollowed({ fields }: ServerInfo): boolean {
  return [...fields.values()].some((value) => value.includes(`,port=${FEED_PORT},`));
}

/** A server may refuse. That matters only once a script writes, and then the feed fails. */
export function setScriptEffects(connection: RedisConnection, isOn: boolean): Promise<void> {
  return attempt(connection, [...EFFECTS.split(' '), Number(isOn)]);
}

/** For after a feed has hung up. They stay on while another is attached. */
export function endScriptEffects(remotes: Remotes, address: string): Promise<void> {
  return remotes.withConnection(address, async (connection) => {
    for (let look = 1; isFollowed(await readInfo(connection, 'replication')); look++) {
      if (look === HANG_UP_LOOKS) return;
      await sleep(LOOK_INTERVAL_MS);
    }
    await setScriptEffects(connection, false);
    // This transaction changes nothing, but its EXEC ends one that a script has left open on the replicas.
    await Promise.all(
      [['MULTI'], ['PUBLISH', 'codis-admin:feed', ''], ['EXEC']].map((each) => attempt(connection, each)),
    );
  });
}

export function effectsLeftOn(address: string): string {
  return `unless server ${address} has restarted, send it ${EFFECTS} 0 before a dashboard moves its slots`;
}

async function attempt(connection: RedisConnection, command: readonly Argument[]): Promise<void> {
  await connection.call(command).catch((error: unknown) => {
    if (!isReplyError(error)) throw error;
  });
}
