import type { Effects } from '../../dashboard/effects.js';
import { isServe } from '../../dashboard/unchecked.js';
import type { AdminApi } from '../../dashboard/unchecked.js';
import type { Session } from '../session.js';
import { peerOf } from './admin-calls.js';
import type { Line } from './line.js';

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
  // An old line says all there is to say: variables that were set for the new commands must not redirect it.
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
  const { Effects } = await import('../../dashboard/effects.js');
  await withLineSession(line, async (session) => {
    const effects = await Effects.open(await session.cluster(), api, call, line.has('force'));
    try {
      await use(effects, session);
    } finally {
      effects.close();
    }
  });
}
