import type { Session } from '../session.js';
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
    product: line.optional('product'),
    auth: line.optional('auth'),
    timeout: line.optional('timeout'),
  };
  // An old line says all there is to say: variables that were set for the new commands must not redirect it.
  return withSession(line.terminal, options, use, { CODIS_AUTH: line.terminal.io.env.CODIS_AUTH });
}
