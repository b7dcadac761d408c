/** Asks a master for its replication stream, as a replica does. */
import type { RedisConnection } from '../../clients/redis.js';
import { failed } from '../../model/errors.js';

/**
 * The port that a feed claims to listen on. Sentinel skips a replica whose port is invalid, so it never learns of a
 * feed. One on port 0 it would remember until reset, even after this process was killed.
 */
export const FEED_PORT = -1;
const CLIENT_NAME = 'codis-admin-feed';

export interface StreamRequest {
  /** `continue` when the stream follows from the offset asked for, `full-sync` when a snapshot comes first. */
  readonly answer: Promise<'continue' | 'full-sync'>;
  /** Fails when the connection ends. */
  readonly ended: Promise<never>;
}

export async function announceFeed(connection: RedisConnection): Promise<void> {
  await Promise.all([
    // The name only helps an operator, and CLIENT may be forbidden.
    connection.call(['CLIENT', 'SETNAME', CLIENT_NAME]).catch(() => undefined),
    connection.call(['REPLCONF', 'listening-port', FEED_PORT, 'capa', 'eof']),
  ]);
}

/** `position` is the arguments of PSYNC. `onBytes` gets whatever follows the answer, and only after `continue`. */
export function requestStream(
  connection: RedisConnection,
  position: string,
  onBytes: (bytes: Buffer) => void,
): StreamRequest {
  let head = Buffer.alloc(0);
  let receive: (bytes: Buffer) => void;
  const answered = new Promise<'continue' | 'full-sync'>((resolve, reject) => {
    receive = (bytes) => {
      head = Buffer.concat([head, bytes]);
      const end = head.indexOf('\r\n');
      if (end < 0) return;
      // While it prepares a snapshot, a master sends bare newlines.
      const line = head.toString('latin1', 0, end).trim();
      receive = () => undefined;
      if (line.startsWith('+FULLRESYNC')) return resolve('full-sync');
      if (!line.startsWith('+CONTINUE')) return reject(refusal(connection, 'PSYNC', line.slice(1)));
      resolve('continue');
      receive = onBytes;
      onBytes(head.subarray(end + 2));
    };
  });
  const ended = connection.stream(`PSYNC ${position}`, (bytes) => connection.isOpen && receive(bytes));
  const answer = Promise.race([answered, ended]);
  answer.catch(() => undefined);
  return { answer, ended };
}

/** The error that a call would have given. */
export function refusal({ address }: RedisConnection, command: string, reply: string): Error {
  const cause = reply.replace(/,? with args beginning with.*/s, '');
  return failed('redis-error', `server ${address} refused ${command}: ${cause}`, { cause });
}
