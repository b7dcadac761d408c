/** What the `--proxy` and `--dashboard` forms have in common. */
import { AdminApi } from '../../dashboard/unchecked.js';
import { normalizeAddress } from '../../model/address.js';
import { usage } from '../../model/errors.js';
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
