/**
 * What a switch leaves on the target, as evidence for an undo. A key that the target lacks was deleted by a client only
 * if the target has lost no data since, and a flush, an empty restart or an older snapshot takes the receipts too.
 */
import { randomUUID } from 'node:crypto';
import { asList, asNumber, asText } from '../clients/resp.js';
import { readInfo } from '../clients/server-info.js';
import type { ServerInfo } from '../clients/server-info.js';
import { deleteOwnFields } from '../deletion/target-copies.js';
import { CodisError, refused } from '../model/errors.js';
import { counted } from '../model/quantities.js';
import { allEnded } from '../model/stop.js';
import type { CutoverReceipt } from '../model/topology.js';
import type { SourceGroup } from '../product/sources.js';
import type { Sides } from '../sync/sides.js';
import type { TargetClient } from '../target/client.js';
import { Ledger } from '../target/ledger.js';
import { LEDGER_PREFIX } from '../target/ledger-names.js';
import { evicts } from '../target/room.js';
import { isKeyOfCopy, scanMasters } from '../target/scan.js';
import type { Page } from '../transfer/interfaces.js';

/** On a sharded target. Spread over its slots, so that a master which a reshard adds gets some too. */
const RECEIPTS = 128;
const PREFIX = `${LEDGER_PREFIX}receipt:`;

export async function writeReceipts(
  target: TargetClient,
  inUse: readonly number[],
  isShared: boolean,
): Promise<CutoverReceipt> {
  const receipt: CutoverReceipt = {
    field: target.access.product,
    id: randomUUID(),
    tags: tagsFor(target),
    databases: inUse.length === 0 ? [0] : inUse,
    evicted: (await target.masters()).map(({ info }) => ({ server: identityOf(info), keys: info.evictedKeys })),
    shared: isShared,
  };
  const write = (database: number): Promise<unknown> =>
    target.call(
      database,
      receipt.tags.map((tag) => ['HSET', nameOf(tag), receipt.field, valueOf(receipt, database)]),
    );
  await allEnded(receipt.databases.map(write));
  return receipt;
}

/**
 * Asks on the connection from which the keys are read, so the answer is that same server's. Returns whether another
 * product has left receipts there too.
 */
export async function confirmReceipts(sides: Sides, source: SourceGroup, receipt: CutoverReceipt): Promise<boolean> {
  const connection = sides.connection(source);
  const names = receipt.tags.map(nameOf).filter((name) => sides.ownerOf(name) === source);
  if (names.length === 0) throw lostData(`${source.master} has taken its slots since the switch, and has no receipt`);
  const read = async (database: number, name: Buffer): Promise<boolean> => {
    const [value, fields] = await Promise.all([
      connection.callIn(database, ['HGET', name, receipt.field]),
      connection.callIn(database, ['HLEN', name]),
    ]);
    if (asText(value) === valueOf(receipt, database)) return asNumber(fields) > 1;
    const event = 'was flushed, restarted empty, restored or replaced';
    throw lostData(`${source.master} ${event}: database ${database} lacks the receipt that the switch left`);
  };
  const [info, hasOthers] = await Promise.all([
    readInfo(connection),
    allEnded(receipt.databases.flatMap((database) => names.map((name) => read(database, name)))),
  ]);
  const before = receipt.evicted?.find(({ server }) => server === identityOf(info))?.keys;
  // The count of evictions starts again with each process, and a replica has none of its master's.
  if (before === undefined && evicts(info))
    throw lostData(`${source.master} evicts when full, and its earlier master or process may have done so`);
  const evicted = info.evictedKeys - (before ?? 0);
  if (evicted > 0) throw lostData(`${source.master} has evicted ${counted(evicted, 'key')} since the switch`);
  return hasOthers.includes(true);
}

/** How many products have receipts there; 0 if this one is not among them. */
export async function countProducts(target: TargetClient, receipt: CutoverReceipt): Promise<number> {
  const [[database = 0], name] = [receipt.databases, nameOf(receipt.tags[0] ?? 0)];
  const [value, fields] = await target.call(database, [
    ['HGET', name, receipt.field],
    ['HLEN', name],
  ]);
  return asText(value) === valueOf(receipt, database) ? asNumber(fields) : 0;
}

export async function eraseReceipts(target: TargetClient, { field, tags, databases }: CutoverReceipt): Promise<void> {
  for (const database of databases) await deleteOwnFields(new Ledger(target, database), tags.map(nameOf), field);
}

/** Removes, from those of the keys that are receipts, what a try at the switch has left there. */
export function eraseUnusedReceipts(target: TargetClient, { database, keys }: Page): Promise<void> {
  return deleteOwnFields(new Ledger(target, database), keys.filter(isReceipt), target.access.product);
}

/** Whether another product has a ledger or a receipt there. */
export async function hasOtherCopies(target: TargetClient): Promise<boolean> {
  for await (const { database, keys } of scanMasters(target)) {
    const own = keys.filter((key) => key.toString('latin1', 0, LEDGER_PREFIX.length) === LEDGER_PREFIX);
    if (own.some((key) => !isReceipt(key) && !isKeyOfCopy(target, key))) return true;
    const fields = await target.call(
      database,
      own.filter(isReceipt).map((key) => ['HKEYS', key]),
    );
    if (fields.flatMap(asList).some((field) => asText(field) !== target.access.product)) return true;
  }
  return false;
}

function isReceipt(key: Buffer): boolean {
  return key.toString('latin1').startsWith(PREFIX);
}

export function lostData(reason: string): CodisError {
  return refused('target-lost-data', `a key that the target lacks may be lost, and not deleted: ${reason}`, {
    hint:
      'restore the target; or add --accept-loss, which copies back what it has and deletes nothing on Codis; ' +
      'or --discard-writes, which copies nothing',
  });
}

function tagsFor(target: TargetClient): number[] {
  const { sharding, owners } = target;
  const spread = Array.from({ length: RECEIPTS }, (_, index) => (index * sharding.count) / RECEIPTS);
  const firsts = [...new Set(owners)].map((master) => owners.indexOf(master));
  const hashSlots = new Set([...firsts, ...(target.kind === 'server' ? [] : spread)]);
  return [...hashSlots].map((hashSlot) => Number(sharding.tagOf(hashSlot)));
}

/** All products share these names, so that each sees the others. */
function nameOf(tag: number): Buffer {
  return Buffer.from(`${PREFIX}{${tag}}`);
}

/** With the database, since SWAPDB keeps every key. */
function valueOf({ id }: CutoverReceipt, database: number): string {
  return `${id}/${database}`;
}

function identityOf({ runId, address }: ServerInfo): string {
  return runId || address;
}
