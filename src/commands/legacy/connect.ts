/** How a line in the original's syntax reaches a proxy, a dashboard or a coordinator. */
import type { Effects } from '../../dashboard/legacy-calls.js';
import { AdminApi, isServe } from '../../dashboard/legacy-checks.js';
import { normalizeAddress } from '../../model/address.js';
import { usage } from '../../model/errors.js';
import type { Session } from '../session.js';
import type { Line } from './line.js';

const LOG_LEVELS = ['DEBUG', 'INFO', 'WARN', 'ERROR', 'NONE'];

type Peer = AdminApi['peer'];

export function peerOf(line: Line, role: Peer['role']): Peer {
  // Go takes an empty host for this machine.
  const address = normalizeAddress(line.text(role).replace(/^:/, 'localhost:'));
  return { role, address, timeoutMs: line.timeoutMs, signal: line.terminal.io.signal };
}

export async function openApi(line: Line, role: Peer['role']): Promise<AdminApi> {
  const api = await AdminApi.open(peerOf(line, role), line.optional('auth') ?? line.terminal.io.env.CODIS_AUTH);
  await api.ping();
  return api;
}

export function logLevel(line: Line): string {
  const level = line.text('log-level').toUpperCase();
  if (level === 'WARNING') return 'WARN';
  if (LOG_LEVELS.includes(level)) return level;
  throw usage('usage', `--log-level must be one of ${LOG_LEVELS.join(', ')}`);
}

/** For the forms that share code with the new commands. */
export async function withLineSession<T>(line: Line, use: (session: Session) => Promise<T>): Promise<T> {
  const { withSession } = await import('../session.js');
  const options = {
    zookeeper: line.optional('zookeeper'),
    zookeeperAuth: line.optional('zookeeper-auth'),
    etcd: line.optional('etcd'),
    etcdAuth: line.optional('etcd-auth'),
    filesystem: line.optional('filesystem'),
    dashboard: line.has('dashboard') ? peerOf(line, 'dashboard').address : undefined,
    product: line.optional('product'),
    auth: line.optional('auth'),
    timeout: line.optional('timeout'),
  };
  // An original line is self-contained: variables that were set for the new commands must not redirect it.
  return withSession(line.terminal, options, use, { CODIS_AUTH: line.terminal.io.env.CODIS_AUTH });
}

/** Makes a call between its checks and its read-back. `serve` does both itself, and has the password. */
export async function withEffects(
  line: Line,
  api: AdminApi,
  call: () => Promise<unknown>,
  use: (effects: Effects, session: Session) => Promise<unknown>,
): Promise<void> {
  if (isServe(api)) return void (await call());
  const { Effects } = await import('../../dashboard/legacy-calls.js');
  await withLineSession(line, async (session) => {
    const effects = await Effects.open(await session.cluster(), api, call, line.has('force'));
    try {
      await use(effects, session);
    } finally {
      effects.close();
    }
  });
}
