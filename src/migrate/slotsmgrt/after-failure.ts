/**
 * What follows a failure in a wave: a rescue after a failover, a count after a restart, and the clean-up of a broken
 * batch.
 */
import { isReplyError } from '../../clients/redis.js';
import type { RedisConnection } from '../../clients/redis.js';
import { readDatabases, readInfo } from '../../clients/server-info.js';
import type { ServerInfo } from '../../clients/server-info.js';
import { permitDuplicateDeletion } from '../../deletion/guard.js';
import type { ErrorCode } from '../../model/error-codes.js';
import { CodisError, failed, hasCode, messageOf } from '../../model/errors.js';
import { quoteKey } from '../../model/keys.js';
import { counted } from '../../model/quantities.js';
import { shellWord } from '../../model/shell.js';
import type { Move } from '../../model/topology.js';
import { endLateTransfers } from '../late-transfers.js';
import { creationsOf, flushesOf } from './count-comparison.js';
import { absentFrom, copyKeys, findSuccessor, keysOnlyOn, replicatingMembers } from './failover.js';
import type { DatabaseKeys } from './failover.js';
import { endOnTarget, waitForTransfer } from './in-flight.js';
import { refuseLossSinceReceipt } from './loss.js';
import type { Masters } from './loss.js';
import type { PairRun } from './pair-run.js';
import { resolveDuplicates } from './replaced-source.js';
import { readTransfer } from './send.js';
import { countSlotKeys, keysIn } from './slot-keys.js';

/**
 * Later than this, clients may have used the successor for a while. A key that only one of the two masters has may then
 * be one that they deleted or made.
 */
const RECENT_MS = 10_000;

const FAILOVER_CODES: readonly ErrorCode[] = [
  'failover-in-progress',
  'failover-unrecorded',
  'not-a-master',
  'replica-lost',
  'replica-behind',
];
const TRANSFER_FAILURE_CODES: readonly ErrorCode[] = ['server-unreachable', 'redis-error', 'transfer-stalled'];

/** Undefined for a server that does not answer. */
type Connect = (address: string) => Promise<RedisConnection | undefined>;

interface Rescue {
  readonly run: PairRun;
  readonly slots: readonly number[];
  readonly connect: Connect;
  readonly isRecent: boolean;
}

/**
 * Repairs what the replicas had not received:
 * - the target's successor lacks keys that have left the source, so they are copied from the old master;
 * - the source's successor keeps keys that have left, which would overwrite newer writes, so they are deleted;
 * - keys that only a dead master had are counted.
 * Throws if there was a failover, or keys are lost; otherwise the caller goes on with its own error.
 */
export async function rescueAfter(run: PairRun, slots: readonly number[], cause: unknown): Promise<void> {
  const { context, link, watch, start } = run;
  if (!watch.isNeeded || slots.length === 0 || !hasCode(cause, ...FAILOVER_CODES, ...TRANSFER_FAILURE_CODES)) return;
  const { topology } = context.writer;
  const connections = new Map<string, Promise<RedisConnection | undefined>>();
  const connect: Connect = (address) => {
    if (!connections.has(address))
      connections.set(
        address,
        context.remotes.connect(address).catch(() => undefined),
      );
    return connections.get(address) ?? Promise.resolve(undefined);
  };
  const rescue = { run, slots, connect, isRecent: performance.now() - watch.confirmedAt < RECENT_MS };
  const targetReplicas = replicatingMembers(topology, link.groups.target, start.target);
  try {
    const [newSource, newTarget] = await Promise.all([
      findSuccessor(
        context,
        topology,
        link.groups.source,
        replicatingMembers(topology, link.groups.source, start.source.info),
      ),
      findSuccessor(context, topology, link.groups.target, targetReplicas),
    ]);
    if (newSource !== undefined || newTarget !== undefined) await repairSuccessors(rescue, newSource, newTarget);
    if (newTarget !== undefined || (await connect(link.target.address)) === undefined) {
      await refuseUnreplicatedLoss(rescue, newTarget === undefined ? targetReplicas : [newTarget], cause);
    }
    const successor = newTarget ?? newSource;
    if (successor === undefined) return;
    // Throwing here also keeps the move from going on with the sync method.
    throw failed(cause.code, cause.message, { hint: recordHint(successor), cause });
  } finally {
    for (const connection of connections.values()) void connection.then((opened) => opened?.close());
  }
}

function recordHint(successor: string): string {
  return `${successor} is a master now; after Sentinel: codis-admin check --fix; by hand: make the old master its replica, then codis-admin server promote ${shellWord(successor)}`;
}

/** The lock stops clients from moving more keys to the old master, and takes the proxies to the new one. */
async function repairSuccessors(rescue: Rescue, newSource?: string, newTarget?: string): Promise<void> {
  const { router, report } = rescue.run.context;
  let isCopied = false;
  try {
    await router.whileLocked(rescue.slots, async () => {
      isCopied = true;
      if (newTarget !== undefined) await copyToSuccessor(rescue, newTarget);
      if (newSource !== undefined) await deleteFromSuccessor(rescue, newSource);
    });
  } catch (error) {
    if (!(error instanceof CodisError) || error.code === 'coordinator-lost') throw error;
    report.warn(`the last batch may not have been put right: ${messageOf(error)}`);
    if (!isCopied && newTarget !== undefined) await copyToSuccessor(rescue, newTarget);
  }
}

async function copyToSuccessor({ run, slots, connect, isRecent }: Rescue, address: string): Promise<void> {
  const { context, link, watch } = run;
  const [old, successor] = await Promise.all([connect(link.target.address), connect(address)]);
  if (old === undefined || successor === undefined) return;
  let copied = 0;
  // A batch that failed is still on the source, and may be on the old master only in part.
  const source = await connect(link.source.address);
  const copy = async (keys: DatabaseKeys): Promise<void> => {
    copied += await copyKeys(old, successor, source ? { ...keys, keys: await absentFrom(source, keys) } : keys);
  };
  if (watch.unconfirmed) await copy({ ...watch.unconfirmed, keys: await absentFrom(successor, watch.unconfirmed) });
  // In sync, clients' requests move keys too.
  if (isRecent) for await (const keys of keysOnlyOn(old, successor, slots)) await copy(keys);
  if (copied > 0) context.report.warn(`rescued ${counted(copied, 'key')} from ${old.address} for ${address}`);
}

async function deleteFromSuccessor({ run, slots, connect, isRecent }: Rescue, address: string): Promise<void> {
  const { context, link, watch } = run;
  const [old, server, keeper] = await Promise.all([link.source.address, address, link.target.address].map(connect));
  if (server === undefined || keeper === undefined) return;
  const permit = await permitDuplicateDeletion(context, { server, keeper, slots });
  const batch = watch.unconfirmed;
  const isUnanswered = batch !== undefined && batch.moved === undefined;
  if (isUnanswered) await endOnTarget(context, { ...link.groups, slots });
  if (batch?.moved !== undefined) await permit.deleteDuplicates(batch.database, batch.keys);
  if (old !== undefined && isRecent) {
    for await (const { database, keys } of keysOnlyOn(server, old, slots))
      await permit.deleteDuplicates(database, keys);
  }
  // A DEL that waits for the lock stays in semi-async, and reaches the successor alone. Last, since this unlocks.
  if (isUnanswered) await resolveDuplicates(context, { source: server, target: keeper }, slots);
}

/** `successors` are the servers that can take the target's place. */
async function refuseUnreplicatedLoss(
  { run, connect }: Rescue,
  successors: readonly string[],
  cause: CodisError,
): Promise<void> {
  const { link, watch } = run;
  const batch = watch.unconfirmed;
  if (batch === undefined || successors.length === 0) return;
  const [source, ...servers] = await Promise.all([link.source.address, ...successors].map(connect));
  const gone = { ...batch, keys: source ? await absentFrom(source, batch) : batch.keys };
  const lacking = await Promise.all(
    servers.map(async (each) => (each ? await absentFrom(each, gone) : gone.keys).length),
  );
  const lost = Math.min(Math.max(...lacking), batch.moved ?? Infinity);
  if (lost === 0) return;
  const best = successors[lacking.indexOf(Math.min(...lacking))] ?? '';
  const message = `${counted(lost, 'key')} reached only ${link.target.address}, and a failover loses them: ${cause.message}`;
  throw failed('keys-lost', message, {
    hint: `save its data if it still has any; to go on without those keys: codis-admin server promote ${shellWord(best)} --force, then add --accept-loss`,
    cause,
  });
}

/**
 * Counts what a master has lost, if it is back by the time the move notices that it was gone.
 * If a server is still down, the next run asks. This comes before a stalled transfer is cancelled: that deletes on the
 * target, whose counters would then explain any loss.
 */
export async function countAfterRestart(run: PairRun, move: Move, begun: readonly number[]): Promise<void> {
  const { remotes, writer } = run.context;
  const count = await remotes
    .withConnection(run.link.source.address, (source) =>
      remotes.withConnection(run.link.target.address, (target) => countBoth(run, source, target, begun)),
    )
    .catch(() => undefined);
  if (count !== undefined) refuseLossSinceReceipt(writer.topology, move.slots, count.masters, count.coming);
}

async function countBoth(
  { context, hasAsync }: PairRun,
  source: RedisConnection,
  target: RedisConnection,
  begun: readonly number[],
): Promise<{ masters: Masters; coming: number }> {
  // A target that hangs must fail this before any wait.
  await target.call(['PING']);
  const onBoth = hasAsync ? await countStalledCopies(source, target, context.settings.timeoutMs) : 0;
  // The source first: a key that moves in between is then counted twice, and never missed.
  const here = await countSlotKeys(source, begun);
  const there = await countSlotKeys(target, []);
  return { masters: { source: here.info, target: there.info }, coming: keysIn(here) - onBoth };
}

/** Waits until each transfer has ended or stalled, and counts the keys that the stalled ones have on both servers. */
async function countStalledCopies(
  source: RedisConnection,
  target: RedisConnection,
  timeoutMs: number,
): Promise<number> {
  let copies = 0;
  for (const database of await readDatabases(source)) {
    await source.select(database);
    if (await waitForTransfer(source, timeoutMs)) continue;
    const batch = { database, keys: (await readTransfer(source))?.keys ?? [] };
    const lacking = new Set([...(await absentFrom(target, batch)), ...(await absentFrom(source, batch))]);
    copies += batch.keys.length - lacking.size;
  }
  return copies;
}

const KEYS_SHOWN = 20;

/**
 * An async batch whose connection breaks leaves keys on both servers, and no longer keeps writes off them. A client
 * that deletes one then reaches the source alone, and the target's copy takes its place.
 * Does nothing after any other failure. It leaves the slots in sync.
 */
export async function clearBrokenBatch(run: PairRun, slots: readonly number[], cause: unknown): Promise<void> {
  const { context, link, watch } = run;
  const { source, target } = link;
  const batch = watch.unconfirmed;
  // Only this answer says that the source has deleted none of the batch.
  if (!isReplyError(cause, /^ERR interrupted/) || !target.isOpen) return;
  if (batch === undefined || batch.moved !== undefined || !batch.isExact) return;
  const { database } = batch;
  await context.router.whileLocked(slots, async () => {
    context.router.useMethod(slots, undefined);
    await endLateTransfers(context, target, { kind: 'async', waitedMs: context.settings.timeoutMs });
    const deletion = await permitDuplicateDeletion(context, { server: target, keeper: source, slots });
    await deletion.deleteDuplicates(database, batch.keys);
    const gone = await absentFrom(source, batch);
    const goneFromBoth = new Set(await absentFrom(target, { database, keys: gone }));
    const revived = gone.filter((key) => !goneFromBoth.has(key));
    if (revived.length === 0) return;
    const [sourceNow, targetNow] = await Promise.all([readInfo(source, 'all'), readInfo(target, 'all')]);
    if (areSurelyDeleted(run, sourceNow, targetNow)) return deletion.repeatDeletion(database, revived);
    const names = revived.slice(0, KEYS_SHOWN).map(quoteKey).join(', ');
    const message = `a transfer broke as clients deleted ${counted(revived.length, 'key')} of it, which may be back: ${names}`;
    throw failed('keys-revived', message, { hint: `look at them in database ${database}, and delete those that are` });
  });
}

/** No client can have made the key anew on the target, and only a client or an expiry has taken it from the source. */
function areSurelyDeleted({ start }: PairRun, source: ServerInfo, target: ServerInfo): boolean {
  return (
    creationsOf(target) === creationsOf(start.target) &&
    flushesOf(source) === flushesOf(start.source.info) &&
    source.evictedKeys === start.source.info.evictedKeys
  );
}
