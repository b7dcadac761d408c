/**
 * Before Redis 5 a master replicates a script's text, which does not say what it wrote. While a feed runs, it is told
 * to replicate the writes. That also stops it sorting replies such as SMEMBERS inside scripts, so it is undone after.
 */
import { isReplyError } from '../../remote/redis.js';
import type { RedisConnection } from '../../remote/redis.js';
import type { Remotes } from '../../remote/remotes.js';
import { readInfo } from '../../remote/server-info.js';
import type { ServerInfo } from '../../remote/server-info.js';
import { FEED_PORT } from './replica-handshake.js';

export function replicatesScriptText(info: ServerInfo): boolean {
  return parseInt(info.version) < 5;
}

/** A server may refuse. That matters only once a script writes, and then the feed fails. */
export async function setScriptEffects(connection: RedisConnection, isOn: boolean): Promise<void> {
  await connection.call(['DEBUG', 'lua-always-replicate-commands', isOn ? 1 : 0]).catch((error: unknown) => {
    if (!isReplyError(error)) throw error;
  });
}

/** For after a feed has hung up. They stay on while another feed, of this process or another, is attached. */
export function endScriptEffects(remotes: Remotes, address: string): Promise<void> {
  return remotes.withConnection(address, async (connection) => {
    const { fields } = await readInfo(connection, 'replication');
    const isFollowed = [...fields.values()].some((value) => value.includes(`,port=${FEED_PORT},`));
    if (!isFollowed) await setScriptEffects(connection, false);
  });
}
