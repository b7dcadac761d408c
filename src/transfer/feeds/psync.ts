/**
 * Joins a master's replication stream with no fork and no file. A feed can join only at an offset within the backlog,
 * which a master makes when it is first asked for a full sync. One that delays diskless syncs does so without forking,
 * so this asks, and hangs up within the delay. A real replica that asks meanwhile gets its sync when the delay is put
 * back.
 */
import type { Context } from '../../clients/context.js';
import type { RedisConnection } from '../../clients/redis.js';
import { readInfo } from '../../clients/server-info.js';
import type { ServerInfo } from '../../clients/server-info.js';
import { failed } from '../../model/errors.js';
import type { CodisError } from '../../model/errors.js';
import { pause } from '../../model/stop.js';
import { BACKLOG_SIZE, freeMemoryOf, HeldSettings } from './settings.js';
import type { SettingOverrides } from './settings.js';

export type FeedContext = Pick<Context, 'remotes' | 'report' | 'signal'>;

export interface JoinedStream {
  readonly replica: RedisConnection;
  /** Fails when the connection ends. */
  readonly ended: Promise<never>;
}

const POLL_MS = 5;
const MIN_BACKLOG_BYTES = 64 * 1024;
const MIN_DELAY_SECONDS = 5;

const DELAYED_SYNCS: SettingOverrides = {
  'repl-diskless-sync': () => 'yes',
  'repl-diskless-sync-delay': (seconds) => (Number(seconds) < MIN_DELAY_SECONDS ? `${MIN_DELAY_SECONDS}` : seconds),
  'repl-diskless-sync-max-replicas': () => '0',
};

/** A backlog counts against `maxmemory`. One that was made smaller must be freed before its size is put back. */
export function backlogLimit(server: ServerInfo): SettingOverrides {
  const room = freeMemoryOf(server);
  const size = Math.max(MIN_BACKLOG_BYTES, Math.floor(room / 4));
  const fits = hasBacklog(server) || Number(server.fields.get('repl_backlog_size')) <= Math.max(size, room / 2);
  return {
    [BACKLOG_SIZE]: (bytes) => (fits ? bytes : `${size}`),
    'repl-backlog-ttl': (seconds) => (fits ? seconds : '1'),
  };
}

/** `server` is the whole INFO of the master that `control` is connected to. */
export async function joinStream(
  context: FeedContext,
  control: RedisConnection,
  server: ServerInfo,
  newReader: () => (bytes: Buffer) => void,
): Promise<JoinedStream> {
  const { remotes, signal } = context;
  const deadline = Date.now() + remotes.timeoutMs;
  // Even where there is a backlog: a busy master can overrun it before PSYNC arrives, and would then fork.
  const delay = new HeldSettings(remotes, server);
  let joined: JoinedStream | undefined;
  try {
    await delay.hold(control, DELAYED_SYNCS);
    while (joined === undefined) {
      if (Date.now() > deadline) throw backlogOverrun(server);
      joined = await tryToJoin(context, control, newReader);
      // With the delay put back, a master would fork for a feed that it has not yet seen hang up.
      while (awaitsSync(await readInfo(control, 'replication')) && Date.now() < deadline) await pause(POLL_MS, signal);
    }
    await delay.release();
    return joined;
  } catch (error) {
    joined?.replica.close();
    await delay.release().catch(() => undefined);
    throw error;
  }
}

/** Redis 3.2 has no replication id, and goes by its run id. */
export function replicationId(info: ServerInfo): string | undefined {
  return info.fields.get('master_replid');
}

/** Undefined if the master answers with a full sync. It has a backlog afterwards. */
async function tryToJoin(
  { remotes, signal }: FeedContext,
  control: RedisConnection,
  newReader: () => (bytes: Buffer) => void,
): Promise<JoinedStream | undefined> {
  const replica = await remotes.connect(control.address);
  let outcome: string | undefined;
  try {
    await announceFeed(replica);
    const info = await readInfo(control);
    const offset = Number(info.fields.get('master_repl_offset'));
    const position = hasBacklog(info) ? `${replicationId(info) ?? info.runId} ${offset + 1}` : '? -1';
    const { answer, ended } = requestStream(replica, position, newReader());
    // A master does not answer until a full sync begins, but it lists who waits for one.
    do outcome = await Promise.race([answer, pause(POLL_MS, signal).then(() => undefined)]);
    while (outcome === undefined && !awaitsSync(await readInfo(control, 'replication')));
    return outcome === 'continue' ? { replica, ended } : undefined;
  } finally {
    if (outcome !== 'continue') replica.close();
  }
}

/** A master has a backlog from its first replica until `repl-backlog-ttl` after its last. */
function hasBacklog(info: ServerInfo): boolean {
  return info.fields.get('repl_backlog_active') === '1';
}

function awaitsSync({ fields }: ServerInfo): boolean {
  return [...fields.values()].some((value) => value.includes(`,port=${FEED_PORT},state=wait_bgsave`));
}

/** The feeds, of any run, that a master lists among its replicas. */
export function countFeeds({ fields }: ServerInfo): number {
  return [...fields.values()].filter((value) => value.includes(`,port=${FEED_PORT},state=online`)).length;
}

function backlogOverrun({ address }: ServerInfo): CodisError {
  return failed('feed-broken', `server ${address} overruns its replication backlog before a feed can join`, {
    hint: `raise its ${BACKLOG_SIZE}, then try again`,
  });
}

/**
 * The port that a feed claims to listen on. Sentinel skips a replica whose port is invalid, so it never learns of a
 * feed. One on port 0 it would remember until reset, even after this process was killed.
 */
const FEED_PORT = -1;
const CLIENT_NAME = 'codis-admin-feed';

export interface StreamRequest {
  /** `continue` when the stream follows from the offset asked for, `full-sync` when a snapshot comes first. */
  readonly answer: Promise<'continue' | 'full-sync'>;
  /** Fails when the connection ends. */
  readonly ended: Promise<never>;
}

async function announceFeed(connection: RedisConnection): Promise<void> {
  await Promise.all([
    // The name only helps an operator, and CLIENT may be forbidden.
    connection.call(['CLIENT', 'SETNAME', CLIENT_NAME]).catch(() => undefined),
    connection.call(['REPLCONF', 'listening-port', FEED_PORT, 'capa', 'eof']),
  ]);
}

/** `position` is the arguments of PSYNC. `onBytes` gets whatever follows the answer, and only after `continue`. */
function requestStream(connection: RedisConnection, position: string, onBytes: (bytes: Buffer) => void): StreamRequest {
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
