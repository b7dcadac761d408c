/** Who holds a product's lock, and waiting for it. */
import type { Context } from '../../live/context.js';
import { CodisError } from '../../model/errors.js';
import type { LockOwner } from '../../model/lock-owner.js';
import { formatDuration } from '../../model/quantities.js';
import { pause } from '../../model/stop.js';
import { callCodis, parseReply } from '../../remote/codis-api.js';
import type { CodisPeer } from '../../remote/codis-api.js';
import type { Store, Writer } from '../../zk-store/store.js';

const RETRY_MS = 200;

/** A dashboard's node outlives it, so it counts as alive only if its API answers with the same token. */
export async function inspectLock(store: Store, product: string, timeoutMs: number): Promise<LockOwner | undefined> {
  const owner = await store.readLock(product);
  if (owner?.kind !== 'dashboard') return owner;
  const peer: CodisPeer = { role: 'dashboard', address: owner.adminAddress, timeoutMs };
  const token = await callCodis(peer, 'GET', '/api/topom/model')
    .then((body) => parseReply<{ token?: string }>(peer, body).token)
    .catch(() => undefined);
  return { ...owner, alive: token === owner.token };
}

export function describeOwner(owner: LockOwner): string {
  const age = owner.startedAt && ` for ${formatDuration(Math.max(0, Date.now() - owner.startedAt.getTime()))}`;
  const pid = owner.pid === undefined ? '' : ` (pid ${owner.pid})`;
  const who = {
    dashboard: `the dashboard at ${owner.adminAddress}${pid}`,
    'codis-admin': `codis-admin on ${owner.hostname}${pid}`,
    unknown: 'an unknown owner',
  }[owner.kind];
  return `${who}${age ?? ''}${owner.alive === false ? ', which does not answer' : ''}`;
}

function lockedError(product: string, owner: LockOwner | undefined): CodisError {
  const lapses = owner === undefined || owner.kind === 'codis-admin';
  const message = `product ${product} is locked by ${owner ? describeOwner(owner) : 'another run'}`;
  return new CodisError('locked', 'locked', message, {
    hint: lapses
      ? 'run the command again later, or wait with --lock-timeout'
      : 'if it is gone: codis-admin lock remove',
  });
}

export async function takeLock({ settings, report, signal }: Context, store: Store, product: string): Promise<Writer> {
  const deadline = Date.now() + settings.lockTimeoutMs;
  for (let announced = false; ;) {
    const writer = await store.tryLock(product);
    if (writer !== undefined) return writer;
    const owner = await inspectLock(store, product, settings.timeoutMs);
    // Only a run of this tool gives the lock up by itself.
    if (Date.now() >= deadline || (owner && owner.kind !== 'codis-admin')) throw lockedError(product, owner);
    if (owner && !announced) report.note(`waiting for the lock, held by ${describeOwner(owner)}`);
    announced ||= owner !== undefined;
    await pause(RETRY_MS, signal);
  }
}
