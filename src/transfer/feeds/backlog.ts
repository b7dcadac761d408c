/** A master's replication backlog holds its latest writes. A feed can join the stream only at an offset within it. */
import type { Context } from '../../live/context.js';
import { failed } from '../../model/errors.js';
import { pause } from '../../model/stop.js';
import type { RedisConnection } from '../../remote/redis.js';
import { readInfo } from '../../remote/server-info.js';
import type { ServerInfo } from '../../remote/server-info.js';
import { requestStream } from './replica-handshake.js';

export type FeedContext = Pick<Context, 'remotes' | 'report' | 'signal'>;

const POLL_MS = 20;

/** A master has one from its first replica until `repl-backlog-ttl` after its last. Without one, a feed makes it fork. */
export function hasBacklog(info: ServerInfo): boolean {
  return info.fields.get('repl_backlog_active') === '1';
}

export function forkWarning(address: string): string {
  return `server ${address} has no replication backlog; making one may make it fork once, as for a new replica`;
}

/** How many bytes the master has put into its stream. */
export function masterOffset(info: ServerInfo): number {
  return Number(info.fields.get('master_repl_offset'));
}

/** Whether the master still has every byte after this offset. */
export function backlogReaches(info: ServerInfo, offset: number): boolean {
  const firstByte = Number(info.fields.get('repl_backlog_first_byte_offset'));
  return hasBacklog(info) && firstByte <= offset + 1 && offset <= masterOffset(info);
}

/**
 * A master makes its backlog as soon as it is asked for a full sync, so this asks and hangs up without reading the
 * snapshot. A master that delays diskless syncs has then not even forked.
 */
export async function createBacklog({ remotes, report, signal }: FeedContext, control: RedisConnection): Promise<void> {
  const { address } = control;
  report.warn(forkWarning(address));
  await remotes.withConnection(address, async (connection) => {
    const { answer } = await requestStream(connection, '? -1', () => undefined);
    const deadline = Date.now() + remotes.timeoutMs;
    while (!hasBacklog(await readInfo(control, 'replication'))) {
      if (Date.now() > deadline) {
        throw failed('feed-refused', `server ${address} made no replication backlog`, { hint: 'codis-admin check' });
      }
      const wait = pause(POLL_MS, signal);
      // A refusal ends the wait.
      await Promise.race([wait, answer.then(() => wait)]);
    }
  });
}
