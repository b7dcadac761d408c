/**
 * A transfer that the source gave up can still be in the network. Arriving after its key has moved again, it would
 * overwrite newer writes. Once the target has closed that connection, nothing more of it is applied.
 */
import { isReplyError } from '../clients/redis.js';
import type { RedisConnection } from '../clients/redis.js';
import { killClients, listClients } from '../clients/server-info.js';
import type { ListedClient } from '../clients/server-info.js';
import { pause } from '../model/stop.js';
import type { WriteContext } from '../routing/write-context.js';

/** What the target lists as the last command of each kind of transfer. */
const LAST_COMMANDS = { async: /^slotsrestore-async/, sync: /^slotsrestore$/, migrate: /^restore$/ } as const;
/** By default a proxy pings each of its connections this often. */
const PROXY_PING_S = 5;
const POLL_MS = 100;

export interface AbandonedTransfer {
  readonly kind: keyof typeof LAST_COMMANDS;
  /** How long the source waited before it gave up. Absent if no transfer was seen to fail, so there is time to wait. */
  readonly waitedMs?: number;
  /** The source still holds its newest connection, which the proxies' requests use too. */
  readonly spareNewest?: boolean;
  /** The source serves the slots meanwhile, so there is time to see whether a silent connection is a proxy's. */
  readonly canWait?: boolean;
}

export async function endLateTransfers(
  context: WriteContext,
  target: RedisConnection,
  { kind, waitedMs, spareNewest, canWait }: AbandonedTransfer,
): Promise<void> {
  const clients = await listClients(target).catch((error: unknown) => {
    if (!isReplyError(error, /unknown command/i)) throw error;
    context.report.warn(`${target.address} has no CLIENT command, so a delayed transfer could overwrite its keys`);
    return [];
  });
  const transfers = clients
    .filter((client) => hasTransferred(client, kind))
    .sort((a, b) => Number(a.get('id')) - Number(b.get('id')));
  if (spareNewest) transfers.pop();
  await close(context, target, [...transfers, ...clients.filter(isSendingFirstKey)]);

  // A proxy's connection is silent too until its first ping, and closing it fails requests. Ages are whole seconds.
  const silent = clients.filter(isSilent);
  if (waitedMs === undefined) return closeUnlessProxies(context, target, kind, silent);
  const leastAge = Math.min(waitedMs / 1000, PROXY_PING_S) - 1;
  const oldEnough = silent.filter((client) => ageOf(client) >= leastAge);
  await (canWait ? closeUnlessProxies(context, target, kind, oldEnough) : close(context, target, oldEnough));
}

/**
 * Waits for the first command of each. Closes any that begins a transfer, or is silent for longer than a proxy would
 * be.
 */
async function closeUnlessProxies(
  context: WriteContext,
  target: RedisConnection,
  kind: AbandonedTransfer['kind'],
  candidates: readonly ListedClient[],
): Promise<void> {
  const ids = new Set(candidates.map((client) => client.get('id')));
  let silent = candidates;
  while (silent.some((client) => ageOf(client) <= PROXY_PING_S + 1)) {
    await pause(POLL_MS, context.signal);
    await context.meter.checkpoint(context.signal);
    const left = (await listClients(target)).filter((client) => ids.has(client.get('id')));
    const arriving = left.filter((client) => hasTransferred(client, kind) || isSendingFirstKey(client));
    await close(context, target, arriving);
    silent = left.filter(isSilent);
  }
  await close(context, target, silent);
}

async function close(
  { writer }: WriteContext,
  target: RedisConnection,
  clients: readonly ListedClient[],
): Promise<void> {
  // After the list is read, so that it holds no connection of a run that has taken over.
  if (clients.length > 0) await writer.confirmLock();
  await killClients(target, clients);
}

function hasTransferred(client: ListedClient, kind: AbandonedTransfer['kind']): boolean {
  return LAST_COMMANDS[kind].test(client.get('cmd') ?? '');
}

function isSendingFirstKey(client: ListedClient): boolean {
  return ['auth', 'select'].includes(client.get('cmd') ?? '') && Number(client.get('qbuf')) > 0;
}

function isSilent(client: ListedClient): boolean {
  return client.get('cmd') === 'NULL';
}

function ageOf(client: ListedClient): number {
  return Number(client.get('age'));
}
