/** Reads the files that guard the page's actions. No error quotes a path: a secret may have been given in its place. */
import { stat } from 'node:fs/promises';
import { createSecureContext } from 'node:tls';
import { CodisError, messageOf, usage } from '../../model/errors.js';
import type { TlsFiles } from '../../serve/listener.js';
import { parseToken } from '../../serve/sign-in.js';
import type { Log } from '../../serve/status-cache.js';
import { readInputBytes } from '../input-file.js';

const MAX_TOKEN_BYTES = 4096;
const MAX_PEM_BYTES = 1024 ** 2;
const READABLE_BY_ALL = 0o004;

export async function readToken(path: string, log: Log): Promise<string> {
  const token = parseToken(await readFileOf('--token-file', path, MAX_TOKEN_BYTES));
  const { mode } = await stat(path);
  if (mode & READABLE_BY_ALL) log.warn('the mode of the token file lets every user read it; use chmod 600');
  return token;
}

export async function readTlsFiles(certPath?: string, keyPath?: string): Promise<TlsFiles | undefined> {
  if (certPath === undefined && keyPath === undefined) return undefined;
  if (certPath === undefined || keyPath === undefined) throw usage('usage', '--tls-cert and --tls-key go together');
  const cert = await readFileOf('--tls-cert', certPath, MAX_PEM_BYTES);
  const key = await readFileOf('--tls-key', keyPath, MAX_PEM_BYTES);
  try {
    if (cert.length === 0 || key.length === 0) throw new Error('a file is empty');
    createSecureContext({ cert, key });
    return { cert, key };
  } catch (error) {
    throw usage('bad-file', `--tls-cert and --tls-key are not a certificate and its key: ${messageOf(error)}`, {
      hint: 'give both in PEM, and the key without a passphrase',
    });
  }
}

async function readFileOf(flag: string, path: string, maxBytes: number): Promise<Buffer> {
  return readInputBytes(path, undefined, maxBytes).catch((error: unknown) => {
    const isLarge = error instanceof CodisError && error.code === 'too-large';
    const cause = isLarge ? 'it is too large' : messageOf(error).split(': ').at(-1);
    throw usage('bad-file', `cannot read the file of ${flag}: ${cause}`, { hint: `write ${flag} PATH` });
  });
}
