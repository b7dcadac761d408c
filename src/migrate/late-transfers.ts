/**
 * A transfer that the source gave up can still be in the network. Arriving after its key has moved again, it would
 * overwrite newer writes. Once the target has closed that connection, nothing more of it is applied.
 */
import { killClient, listClients } from '../remote/clients.js';
import type { ListedClient } from '../remote/clients.js';
import type { RedisConnection } from '../remote/redis.js';

/** What the target lists as the last command of each kind of transfer. */
const LAST_COMMANDS = { async: /^slotsrestore-async/, sync: /^slotsrestore$/, migrate: /^restore$/ } as const;
/** By default a proxy pings each of its connections this often. */
const PROXY_PING_MS = 5000;

export interface Abandoned {
  readonly kind: keyof typeof LAST_COMMANDS;
  /** How long the source waited before it gave up. */
  readonly waitedMs: number;
  /** The source has since sent a key, so its newest connection is in use, by the proxies' requests too. */
  readonly resent?: boolean;
}

export async function endLateTransfers(target: RedisConnection, { kind, waitedMs, resent }: Abandoned): Promise<void> {
  const clients = await listClients(target);
  const transfers = clients
    .filter((client) => LAST_COMMANDS[kind].test(client.get('cmd') ?? ''))
    .sort((a, b) => Number(a.get('id')) - Number(b.get('id')));
  if (resent) transfers.pop();
  const unnamed = clients.filter((client) => mayAwaitFirstKey(client, waitedMs));
  for (const client of [...transfers, ...unnamed]) await killClient(target, client);
}

/** A proxy's unused connection looks the same, and closing it fails one request, so the younger ones are spared. */
function mayAwaitFirstKey(client: ListedClient, waitedMs: number): boolean {
  const command = client.get('cmd');
  if (command === 'auth' || command === 'select') return Number(client.get('qbuf')) > 0;
  return command === 'NULL' && Number(client.get('age')) + 1 >= Math.min(waitedMs, PROXY_PING_MS) / 1000;
}
