/**
 * Deletes a server's keys of slots that other groups serve. A key goes only once its keeper is seen to have it. Keys
 * that the keeper lacks go last, and only if all that is known says that clients deleted them there.
 */
import { SLOT_COUNT, slotOfKey } from '../../model/slots.js';
import { allEnded } from '../../model/stop.js';
import type { RedisConnection } from '../../remote/redis.js';
import { pageSizeFor } from '../../remote/scan.js';
import { readSlotCounts, scanMaySkipKeys } from '../../remote/scan.js';
import { readDatabases, readInfo } from '../../remote/server-info.js';
import type { WriteContext } from '../context.js';
import { scanSlots } from '../slot-scan.js';
import { Findings, lastCopies, lookUp } from './evidence.js';
import type { Keeper, Trust } from './evidence.js';
import { permitDeletion } from './guard.js';
import type { DeletionPermit } from './guard.js';

export interface Purge {
  /** The server that loses the keys, on a connection of the caller's own. */
  readonly server: RedisConnection;
  readonly keepers: readonly Keeper[];
  readonly grounds: 'handed-over' | 'copies';
}

type Visit = (keeper: Keeper, database: number, keys: readonly Buffer[]) => Promise<void>;

/** Pages that are looked up and deleted while the next ones are read, which hides the distance to the servers. */
const PAGES_IN_FLIGHT = 4;
const PERMIT_LIFE_MS = 1000;
/** With more absent keys than this, a second scan finds them again. */
const MOST_REMEMBERED_KEYS = 50_000;

export async function purge(context: WriteContext, { server, keepers, grounds }: Purge): Promise<void> {
  const { meter, signal } = context;
  const slots = keepers.flatMap((keeper) => keeper.slots);
  if (slots.length === 0) return;
  const [permit, info] = await Promise.all([
    permitDeletion(context, { server, slots, grounds }),
    readInfo(server, 'server'),
    refuseLastCopies(server, keepers, signal, () => meter.checkpoint(signal)),
  ]);
  const beforePage = renewing(context, permit, grounds);
  for (let found = true; found; found &&= scanMaySkipKeys(info) && (await holdsKeys(server, slots))) {
    found = await sweep({ server, keepers }, permit, beforePage, signal);
  }
}

/** One scan, and the deletion of what it finds. Says whether it found any key. */
async function sweep(
  { server, keepers }: Omit<Purge, 'grounds'>,
  permit: DeletionPermit,
  beforePage: (keys: number) => Promise<void>,
  signal: AbortSignal,
): Promise<boolean> {
  const findings = new Map(keepers.map((keeper) => [keeper, new Findings()]));
  let remembered: { database: number; keys: Buffer[] }[] | undefined = [];
  let absentCount = 0;
  await visitKeys(server, keepers, signal, beforePage, async (keeper, database, keys) => {
    const { present, absent } = await lookUp(keeper.server, database, keys);
    findings.get(keeper)?.add('present', database, present);
    const [, unexpired] = await Promise.all([permit.deleteKeys(database, present), stillOn(server, database, absent)]);
    if (unexpired.length === 0) return;
    findings.get(keeper)?.add('absent', database, unexpired);
    if ((absentCount += unexpired.length) > MOST_REMEMBERED_KEYS) remembered = undefined;
    // Copies, since a key is a view that would keep its whole page alive.
    remembered?.push({ database, keys: unexpired.map((key) => Buffer.from(key)) });
  });
  if (absentCount === 0) return [...findings.values()].some(({ present }) => present > 0);

  for (const [keeper, found] of findings) {
    if (found.absent === 0) continue;
    // Asked again, since the keeper may have been flushed during the scan.
    const trust = await keeper.trust();
    if (trust.level === 'evicting') continue;
    if (trust.level === 'doubted' || (await found.anyVanished(keeper, signal))) {
      throw lastCopies(server.address, keeper, found, trust);
    }
  }
  await permit.renew();
  if (remembered === undefined) {
    await visitKeys(server, keepers, signal, beforePage, (_, database, keys) => permit.deleteKeys(database, keys));
  } else await allEnded(remembered.map(({ database, keys }) => permit.deleteKeys(database, keys)));
  return true;
}

/** By the counts of a codis-server, which take no scan. */
async function holdsKeys(server: RedisConnection, slots: readonly number[]): Promise<boolean> {
  for (const database of await readDatabases(server)) {
    await server.select(database);
    const counts = await readSlotCounts(server);
    if (slots.some((slot) => counts.has(slot))) return true;
  }
  return false;
}

/** Changes nothing. Where a keeper is not proven, every key is looked up before the first one is deleted. */
export async function refuseLastCopies(
  server: RedisConnection,
  keepers: readonly Keeper[],
  signal: AbortSignal,
  beforePage: () => Promise<void> = () => Promise.resolve(),
): Promise<void> {
  const unproven = new Map<Keeper, { trust: Trust; found: Findings }>();
  await allEnded(
    keepers.map(async (keeper) => {
      const trust = await keeper.trust();
      if (trust.level === 'likely' || trust.level === 'doubted') unproven.set(keeper, { trust, found: new Findings() });
    }),
  );
  if (unproven.size === 0) return;
  await visitKeys(server, [...unproven.keys()], signal, beforePage, async (keeper, database, keys) => {
    const { trust, found } = unproven.get(keeper) ?? {};
    const { present, absent } = await lookUp(keeper.server, database, keys);
    const differing = trust?.level === 'doubted' ? await keeper.differing(database, present) : [];
    found?.add('present', database, present);
    found?.add('absent', database, await stillOn(server, database, [...absent, ...differing]));
  });
  for (const [keeper, { trust, found }] of unproven) {
    const isUnsafe =
      trust.level === 'doubted' ? found.absent > 0 : found.mostlyAbsent || (await found.anyVanished(keeper, signal));
    if (isUnsafe) throw lastCopies(server.address, keeper, found, trust);
  }
}

/** A key that has expired since the scan is missing from both servers, and is no loss. */
async function stillOn(server: RedisConnection, database: number, keys: readonly Buffer[]): Promise<readonly Buffer[]> {
  return keys.length === 0 ? keys : (await lookUp(server, database, keys)).present;
}

/** A safe point can last for hours, so the permit's age is looked at after it. */
function renewing(
  { meter, signal }: WriteContext,
  permit: DeletionPermit,
  grounds: Purge['grounds'],
): (keys: number) => Promise<void> {
  let renewedAt = performance.now();
  let since = renewedAt;
  return async (keys) => {
    await meter.pacePurged(grounds === 'handed-over' ? keys : 0, since, signal);
    since = performance.now();
    if (performance.now() - renewedAt < PERMIT_LIFE_MS) return;
    await permit.renew();
    renewedAt = performance.now();
  };
}

/** One scan of each database serves all the keepers. */
async function visitKeys(
  server: RedisConnection,
  keepers: readonly Keeper[],
  signal: AbortSignal,
  beforePage: (keys: number) => Promise<void>,
  visit: Visit,
): Promise<void> {
  const keeperOf = new Uint16Array(SLOT_COUNT);
  keepers.forEach(({ slots }, index) => slots.forEach((slot) => (keeperOf[slot] = index)));
  const share = (keys: Buffer[], index: number): Buffer[] =>
    keepers.length === 1 ? keys : keys.filter((key) => keeperOf[slotOfKey(key)] === index);
  const slots = keepers.flatMap((keeper) => keeper.slots);
  const since = performance.now();
  const databases = await readDatabases(server);
  const pageSize = pageSizeFor(performance.now() - since);
  for (const database of databases) {
    await server.select(database);
    const inFlight: Promise<unknown>[] = [];
    try {
      for await (const page of scanSlots(server, slots, signal, pageSize)) {
        await beforePage(page.length);
        const visits = keepers.flatMap((keeper, index) => {
          const keys = share(page, index);
          return keys.length === 0 ? [] : [visit(keeper, database, keys)];
        });
        const visited = allEnded(visits);
        visited.catch(() => undefined);
        if (inFlight.push(visited) >= PAGES_IN_FLIGHT) await inFlight.shift();
      }
    } finally {
      // Before another database is selected, and so that no deletion outlives a failure.
      await Promise.allSettled(inFlight);
    }
    await Promise.all(inFlight);
  }
}
