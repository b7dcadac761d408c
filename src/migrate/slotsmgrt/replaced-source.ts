/**
 * Of a key on both servers the source's copy counts. But a source that has restarted from a snapshot, or a replica that
 * took its place unseen, has keys back that had left it, and those would overwrite the target's newer ones.
 */
import type { RedisConnection } from '../../clients/redis.js';
import { asNumber, asText } from '../../clients/resp.js';
import { callsOf, readInfo } from '../../clients/server-info.js';
import { permitDuplicateDeletion } from '../../deletion/guard.js';
import { parseAddress } from '../../model/address.js';
import { describeSlots } from '../../model/change.js';
import { failed } from '../../model/errors.js';
import { describeKeys } from '../../model/keys.js';
import { counted, sum } from '../../model/quantities.js';
import { isSplit } from '../../model/routes.js';
import { formatSlots, slotOfKey, sortedSlots } from '../../model/slots.js';
import { allEnded } from '../../model/stop.js';
import { slotOf, withSlots } from '../../model/topology.js';
import type { Move } from '../../model/topology.js';
import type { WriteContext } from '../../routing/write-context.js';
import type { Link } from '../connections.js';
import { Expiries } from './expiries.js';
import type { DatabaseKeys } from './failover.js';
import { isSourceReplaced } from './loss.js';
import { UNFINISHED_KEY_TTL_MS } from './send.js';
import { countSlotKeys, keysIn, scanSlots } from './slot-keys.js';

const SCAN_KEYS = 2000;
/** The source runs a whole pipeline even if each call waits on a frozen target. */
const SENT_AT_ONCE = 32;

type Connections = Pick<Link, 'source' | 'target'>;

export async function resolveDuplicatesIfReplaced(
  context: WriteContext,
  connections: Connections,
  slots: readonly number[],
): Promise<void> {
  const { topology } = context.writer;
  const split = slots.filter((id) => isSplit(slotOf(topology, id)));
  if (split.length === 0 || !isSourceReplaced(topology, slots, await readInfo(connections.source, 'server'))) return;
  await resolveDuplicates(context, connections, split);
}

/**
 * Deletes the source's copy of a key on both servers, unless it differs and clients may have written it. The slot of
 * such a key is finished without it, since a request to a split slot would overwrite the other copy.
 * Ends any lock on the slots if it has looked at their keys.
 */
export async function resolveDuplicates(
  context: WriteContext,
  connections: Connections,
  slots: readonly number[],
): Promise<void> {
  const { router, report } = context;
  const { source, target } = connections;
  const [here, there] = await Promise.all([countSlotKeys(source, slots), countSlotKeys(target, slots)]);
  if (here.slots.length === 0 || there.slots.length === 0) return;
  await router.whileLocked(slots, async () => {
    const permit = await permitDuplicateDeletion(context, { server: source, keeper: target, slots });
    // A proxy writes to the source of a split slot only through this command.
    const hasServed = callsOf(await readInfo(source, 'commandstats'), 'slotsmgrt-exec-wrapper') > 0;
    const conflicting = new Set<number>();
    const deleted = await repeatUntilNoneRemoved(source, slots, async ({ database, keys }) => {
      const isWhole = await Promise.all(keys.map((key) => hasArrivedWhole(connections, database, key)));
      const returned = keys.filter((_, index) => isWhole[index]);
      const differing = new Set(hasServed ? await differingOf(connections, { database, keys: returned }) : []);
      for (const key of differing) conflicting.add(slotOfKey(key));
      const stale = returned.filter((key) => !differing.has(key));
      await permit.deleteDuplicates(database, stale);
      return stale.length;
    });
    if (deleted > 0)
      report.warn(`${source.address} had ${counted(deleted, 'key')} back that had moved; the target's are kept`);
    if (conflicting.size > 0) await finishDisputed(context, connections, sortedSlots([...conflicting]));
  });
}

/** A move cannot end while its source keeps keys that may hold writes. */
export async function refuseDisputed({ writer }: WriteContext, source: RedisConnection, move: Move): Promise<void> {
  const disputed = move.slots.filter((id) => slotOf(writer.topology, id).action.disputed);
  if (disputed.length === 0) return;
  const counts = await countSlotKeys(source, disputed);
  if (counts.slots.length === 0) return;
  const examples: Buffer[] = [];
  for await (const { keys } of pagesOf(source, disputed)) if (examples.push(...keys.slice(0, 20)) >= 20) break;
  const strays = `codis-admin key strays --group ${move.source} --slots ${formatSlots(disputed)}`;
  const keys = `${counted(keysIn(counts), 'key')} with another value than group ${move.target}`;
  throw failed(
    'keys-conflict',
    `${source.address} has ${keys}, and clients may have written both: ${describeKeys(examples)}`,
    {
      hint: `clients see the target's; ${strays} lists them; put the right values through a proxy, then delete the source's with --drop`,
    },
  );
}

/** The slots must be locked. Each key goes without the others of its hash tag, which may be in dispute. */
async function finishDisputed(
  context: WriteContext,
  connections: Connections,
  slots: readonly number[],
): Promise<void> {
  const { router, report, settings } = context;
  const { source, target } = connections;
  const { host, port } = parseAddress(target.address);
  const waitMs = settings.migration.timeoutMs;
  await new Expiries(context, source).sweep(await countSlotKeys(source, slots));
  await repeatUntilNoneRemoved(source, slots, async ({ database, keys }) => {
    const send = async (key: Buffer): Promise<number> =>
      (await hasArrivedWhole(connections, database, key))
        ? 0
        : asNumber(
            await source.callIn(database, ['SLOTSMGRTONE', host, port, waitMs, key], waitMs + settings.timeoutMs),
          );
    let sent = 0;
    for (let at = 0; at < keys.length; at += SENT_AT_ONCE)
      sent += sum(await allEnded(keys.slice(at, at + SENT_AT_ONCE).map(send)));
    return sent;
  });
  await router.store((topology) =>
    withSlots(topology, slots, (slot) => ({ ...slot, action: { ...slot.action, state: 'finished', disputed: true } })),
  );
  report.warn(
    `${source.address} and ${target.address} have different values for keys of ${describeSlots(slots)}; both are kept, and clients see the second's`,
  );
}

/** A scan can skip keys while its table shrinks. `remove` gives how many keys it took from the server; so does this. */
async function repeatUntilNoneRemoved(
  server: RedisConnection,
  slots: readonly number[],
  remove: (page: DatabaseKeys) => Promise<number>,
): Promise<number> {
  for (let removed = 0; ;) {
    const before = removed;
    for await (const page of pagesOf(server, slots)) removed += await remove(page);
    if (removed === before) return removed;
  }
}

async function* pagesOf(server: RedisConnection, slots: readonly number[]): AsyncGenerator<DatabaseKeys> {
  const held = (await countSlotKeys(server, slots)).slots;
  for (const database of new Set(held.map((each) => each.database))) {
    const inDatabase = held.filter((each) => each.database === database);
    for await (const { keys } of scanSlots(server, inDatabase, SCAN_KEYS)) yield { database, keys };
  }
}

async function differingOf({ source, target }: Connections, { database, keys }: DatabaseKeys): Promise<Buffer[]> {
  // Loaded on use, since every edit loads this file.
  const { ValueComparer, serverSide } = await import('../../transfer/redis/value-comparer.js');
  const verdicts = await new ValueComparer(serverSide(source, database), serverSide(target, database)).compare(keys);
  return keys.filter((_, index) => ['type', 'value', 'ttl'].includes(verdicts[index] ?? ''));
}

/** A big key arrives in chunks, and until the last one has a time to live that is not its own. */
async function hasArrivedWhole({ source, target }: Connections, database: number, key: Buffer): Promise<boolean> {
  const ttl = asNumber(await target.callIn(database, ['PTTL', key]));
  if (ttl < 0 || ttl > UNFINISHED_KEY_TTL_MS) return ttl !== -2;
  const [own, type] = await Promise.all([
    source.callIn(database, ['PTTL', key]),
    target.callIn(database, ['TYPE', key]),
  ]);
  return asText(type) === 'string' || (asNumber(own) >= 0 && asNumber(own) <= UNFINISHED_KEY_TTL_MS);
}
