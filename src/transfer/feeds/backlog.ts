/**
 * Joins a master's replication stream with no fork and no file. A feed can join only at an offset within the backlog,
 * which a master makes when it is first asked for a full sync. One that delays diskless syncs does so without forking,
 * so this asks, and hangs up within the delay. A real replica that asks meanwhile gets its sync when the delay is put back.
 */
import type { Context } from '../../clients/context.js';
import type { RedisConnection } from '../../clients/redis.js';
import { readInfo } from '../../clients/server-info.js';
import type { ServerInfo } from '../../clients/server-info.js';
import { failed } from '../../model/errors.js';
import type { CodisError } from '../../model/errors.js';
import { pause } from '../../model/stop.js';
import { announceFeed, FEED_PORT, requestStream } from './replica-handshake.js';
import { BACKLOG_SIZE, HeldSettings, roomOf } from './settings.js';
import type { Needs } from './settings.js';

export type FeedContext = Pick<Context, 'remotes' | 'report' | 'signal'>;

export interface JoinedStream {
  readonly replica: RedisConnection;
  /** Fails when the connection ends. */
  readonly ended: Promise<never>;
}

const POLL_MS = 5;
const LEAST_BACKLOG_BYTES = 64 * 1024;
const LEAST_DELAY_SECONDS = 5;

const DELAYED_SYNCS: Needs = {
  'repl-diskless-sync': () => 'yes',
  'repl-diskless-sync-delay': (seconds) => (Number(seconds) < LEAST_DELAY_SECONDS ? `${LEAST_DELAY_SECONDS}` : seconds),
  'repl-diskless-sync-max-replicas': () => '0',
};

/** A backlog counts against `maxmemory`. One that was made smaller must be freed before its size is put back. */
export function backlogLimit(server: ServerInfo): Needs {
  const room = roomOf(server);
  const size = Math.max(LEAST_BACKLOG_BYTES, Math.floor(room / 4));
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
      if (Date.now() > deadline) throw outrun(server);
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

/** Redis 3.2 has none, and goes by its run id. */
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

/** A master has one from its first replica until `repl-backlog-ttl` after its last. */
function hasBacklog(info: ServerInfo): boolean {
  return info.fields.get('repl_backlog_active') === '1';
}

function awaitsSync({ fields }: ServerInfo): boolean {
  return [...fields.values()].some((value) => value.includes(`,port=${FEED_PORT},state=wait_bgsave`));
}

function outrun({ address }: ServerInfo): CodisError {
  return failed('feed-broken', `server ${address} overruns its replication backlog before a feed can join`, {
    hint: `raise its ${BACKLOG_SIZE}, then try again`,
  });
}
