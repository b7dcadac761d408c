/**
 * Of a key on both servers the source's copy counts. But a source that has restarted from a snapshot, or a replica that
 * took its place unseen, has keys back that had left it, and those would overwrite the target's newer ones.
 */
import type { WriteContext } from '../../live/context.js';
import { permitDuplicateDeletion } from '../../live/deletion/duplicates.js';
import { counted } from '../../model/quantities.js';
import { asNumber, asText } from '../../remote/redis.js';
import type { RedisConnection } from '../../remote/redis.js';
import { readInfo } from '../../remote/server-info.js';
import type { Link } from '../link.js';
import { UNFINISHED_KEY_TTL_MS } from './async-transfer.js';
import { scanSlots } from './batches.js';
import { readHolding } from './holding.js';
import { callsOf } from './removals.js';

const SCAN_KEYS = 2000;
/** Idle times are whole seconds, and the keys of a snapshot are loaded one after another. */
const IDLE_SLACK_S = 2;

type Connections = Pick<Link, 'source' | 'target'>;

/** Ends any lock on the slots if it has looked at their keys. */
export async function deleteReturnedKeys(
  { context, link }: { readonly context: WriteContext; readonly link: Connections },
  slots: readonly number[],
): Promise<void> {
  const { source, target } = link;
  const [here, there] = await Promise.all([readHolding(source, slots), readHolding(target, slots)]);
  if (here.slots.length === 0 || there.slots.length === 0) return;
  const hasServed = callsOf(here.info, 'slotsmgrt-exec-wrapper') > 0;
  let [deleted, inUse] = [0, 0];
  await context.router.whileLocked(slots, async () => {
    const permit = await permitDuplicateDeletion(context, { server: source, keeper: target, slots });
    for (const database of new Set(there.slots.map((each) => each.database))) {
      const inDatabase = here.slots.filter((each) => each.database === database);
      for await (const { keys } of scanSlots(source, inDatabase, SCAN_KEYS)) {
        const isWhole = await Promise.all(keys.map((key) => hasArrivedWhole(link, database, key)));
        const returned = keys.filter((_, index) => isWhole[index]);
        const unused = hasServed ? await untouched(link, database, returned, keys) : returned;
        await permit.deleteDuplicates(database, unused);
        [deleted, inUse] = [deleted + unused.length, inUse + returned.length - unused.length];
      }
    }
  });
  const { report } = context;
  if (deleted > 0)
    report.warn(`${source.address} had ${counted(deleted, 'key')} back that had moved; the target's are kept`);
  if (inUse > 0)
    report.warn(
      `clients have used ${counted(inUse, 'key')} that ${source.address} had back; these replace the target's`,
    );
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

/**
 * A copy that clients have touched since may hold their writes. On a promoted replica, that is one used later than the
 * target's. A restart touches every key, so there it is one used later than the idlest of `neighbours`.
 */
async function untouched(
  { source, target }: Connections,
  database: number,
  keys: readonly Buffer[],
  neighbours: readonly Buffer[],
): Promise<Buffer[]> {
  if (keys.length === 0) return [];
  const idleOn = (server: RedisConnection, some: readonly Buffer[]): Promise<number[]> =>
    Promise.all(some.map(async (key) => asNumber(await server.callIn(database, ['OBJECT', 'IDLETIME', key]))));
  const [here, there, around, { fields }] = await Promise.all([
    idleOn(source, keys),
    idleOn(target, keys),
    idleOn(source, neighbours),
    readInfo(source, 'server'),
  ]);
  const sinceLoad = around.reduce((most, each) => Math.max(most, each), 0) - IDLE_SLACK_S;
  return keys.filter((_, index) => {
    const [own = 0, other = 0] = [here[index], there[index]];
    const wasRunning = Number(fields.get('uptime_in_seconds')) > other + IDLE_SLACK_S;
    return own >= Math.max(IDLE_SLACK_S, wasRunning ? other : sinceLoad);
  });
}
