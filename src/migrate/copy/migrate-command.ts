import { parseAddress } from '../../model/address.js';
import type { Argument, Login } from '../../remote/redis.js';

/** Makes a stock server copy one key to `target`. A codis-server's MIGRATE cannot log in, so it is never given this. */
export function migrateCommand(
  target: string,
  key: Buffer,
  { database, waitMs, auth, user }: { readonly database: number; readonly waitMs: number } & Login,
): Argument[] {
  const { host, port } = parseAddress(target);
  // A needless AUTH fails the call after the key was stored.
  const login = user !== undefined ? ['AUTH2', user, auth] : auth === '' ? [] : ['AUTH', auth];
  return ['MIGRATE', host, port, '', database, waitMs, 'COPY', 'REPLACE', ...login, 'KEYS', key];
}
