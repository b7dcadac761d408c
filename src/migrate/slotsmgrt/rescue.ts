/**
 * After a failure in a wave, puts right what the replicas had not heard of:
 * - the target's successor lacks keys that have left the source, so they are copied from the old master;
 * - the source's successor keeps keys that have left, which would overwrite newer writes, so they are deleted;
 * - keys that only a dead master had are counted.
 */
import type { RedisConnection } from '../../clients/redis.js';
import { permitDuplicateDeletion } from '../../deletion/duplicates.js';
import { CodisError, failed, hasCode, messageOf } from '../../model/errors.js';
import { counted } from '../../model/quantities.js';
import { shellWord } from '../../model/shell.js';
import { replicatingMembers } from './failover-watch.js';
import { endOnTarget } from './in-flight.js';
import { settleReturnedKeys } from './replaced-source.js';
import { absentFrom, copyKeys, findSuccessor, surplusOf } from './successor.js';
import type { Keys } from './successor.js';
import type { Transit } from './transit.js';

/**
 * Later than this, clients may have used the successor for a while. A key that only one of the two masters has may then
 * be one that they deleted or made.
 */
const PROMPT_MS = 10_000;

const SIGNS = ['failover-in-progress', 'failover-unrecorded', 'not-a-master', 'replica-lost', 'replica-behind'];
const BREAKDOWNS = ['server-unreachable', 'redis-error', 'transfer-stalled'];

/** Undefined for a server that does not answer. */
type Connect = (address: string) => Promise<RedisConnection | undefined>;

interface Rescue {
  readonly transit: Transit;
  readonly slots: readonly number[];
  readonly connect: Connect;
  readonly isPrompt: boolean;
}

/** Throws if there was a failover, or keys are lost; otherwise the caller goes on with its own error. */
export async function rescueAfter(transit: Transit, slots: readonly number[], cause: unknown): Promise<void> {
  const { context, link, watch, start } = transit;
  if (!watch.isNeeded || slots.length === 0 || !hasCode(cause, ...SIGNS, ...BREAKDOWNS)) return;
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
  const rescue = { transit, slots, connect, isPrompt: performance.now() - watch.confirmedAt < PROMPT_MS };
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
    if (newSource !== undefined || newTarget !== undefined) await mend(rescue, newSource, newTarget);
    if (newTarget !== undefined || (await connect(link.target.address)) === undefined) {
      await refuseLoss(rescue, newTarget === undefined ? targetReplicas : [newTarget], cause);
    }
    const successor = newTarget ?? newSource;
    if (successor === undefined) return;
    // Also keeps the move from going on in sync.
    throw failed(cause.code, cause.message, { hint: recordHint(successor), cause });
  } finally {
    for (const connection of connections.values()) void connection.then((opened) => opened?.close());
  }
}

function recordHint(successor: string): string {
  return `${successor} is a master now; after Sentinel: codis-admin check --fix; by hand: make the old master its replica, then codis-admin server promote ${shellWord(successor)}`;
}

/** The lock stops clients from moving more keys to the old master, and takes the proxies to the new one. */
async function mend(rescue: Rescue, newSource?: string, newTarget?: string): Promise<void> {
  const { router, report } = rescue.transit.context;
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

async function copyToSuccessor({ transit, slots, connect, isPrompt }: Rescue, address: string): Promise<void> {
  const { context, link, watch } = transit;
  const [old, successor] = await Promise.all([connect(link.target.address), connect(address)]);
  if (old === undefined || successor === undefined) return;
  let copied = 0;
  // A batch that failed is still on the source, and may be on the old master only in part.
  const source = await connect(link.source.address);
  const copy = async (keys: Keys): Promise<void> => {
    copied += await copyKeys(old, successor, source ? { ...keys, keys: await absentFrom(source, keys) } : keys);
  };
  if (watch.unconfirmed) await copy({ ...watch.unconfirmed, keys: await absentFrom(successor, watch.unconfirmed) });
  // In sync, clients' requests move keys too.
  if (isPrompt) for await (const keys of surplusOf(old, successor, slots)) await copy(keys);
  if (copied > 0) context.report.warn(`rescued ${counted(copied, 'key')} from ${old.address} for ${address}`);
}

async function deleteFromSuccessor({ transit, slots, connect, isPrompt }: Rescue, address: string): Promise<void> {
  const { context, link, watch } = transit;
  const [old, server, keeper] = await Promise.all([link.source.address, address, link.target.address].map(connect));
  if (server === undefined || keeper === undefined) return;
  const permit = await permitDuplicateDeletion(context, { server, keeper, slots });
  const batch = watch.unconfirmed;
  const isUnanswered = batch !== undefined && batch.moved === undefined;
  if (isUnanswered) await endOnTarget(context, { ...link.groups, slots });
  if (batch?.moved !== undefined) await permit.deleteDuplicates(batch.database, batch.keys);
  if (old !== undefined && isPrompt) {
    for await (const { database, keys } of surplusOf(server, old, slots)) await permit.deleteDuplicates(database, keys);
  }
  // A DEL that waits for the lock stays in semi-async, and reaches the successor alone. Last, since this unlocks.
  if (isUnanswered) await settleReturnedKeys(context, { source: server, target: keeper }, slots);
}

/** `heirs` are the servers that can take the target's place. */
async function refuseLoss({ transit, connect }: Rescue, heirs: readonly string[], cause: CodisError): Promise<void> {
  const { link, watch } = transit;
  const batch = watch.unconfirmed;
  if (batch === undefined || heirs.length === 0) return;
  const [source, ...servers] = await Promise.all([link.source.address, ...heirs].map(connect));
  const gone = { ...batch, keys: source ? await absentFrom(source, batch) : batch.keys };
  const lacking = await Promise.all(
    servers.map(async (each) => (each ? await absentFrom(each, gone) : gone.keys).length),
  );
  const lost = Math.min(Math.max(...lacking), batch.moved ?? Infinity);
  if (lost === 0) return;
  const heir = heirs[lacking.indexOf(Math.min(...lacking))] ?? '';
  const message = `${counted(lost, 'key')} reached only ${link.target.address}, and a failover loses them: ${cause.message}`;
  throw failed('keys-lost', message, {
    hint: `save its data if it still has any; to go on without those keys: codis-admin server promote ${shellWord(heir)} --force, then add --accept-loss`,
    cause,
  });
}
