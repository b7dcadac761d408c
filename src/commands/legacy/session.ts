import type { Session } from '../session.js';
import type { Line } from './line.js';

/** For the forms that share code with the new commands. */
export async function withLineSession<T>(line: Line, use: (session: Session) => Promise<T>): Promise<T> {
  const [{ Session }, { resolveSettings }] = await Promise.all([import('../session.js'), import('../settings.js')]);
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
  const settings = await resolveSettings(options, { CODIS_AUTH: line.terminal.io.env.CODIS_AUTH });
  const session = new Session(line.terminal, options, settings);
  try {
    return await use(session);
  } finally {
    await session.close();
  }
}
