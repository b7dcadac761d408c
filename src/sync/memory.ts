/** Whether the target has the memory for a copy and its ledger, by an estimate from a sample of the keys. */
import type { CutoverFinding } from '../model/cutover.js';
import { formatBytes, sum } from '../model/quantities.js';
import type { TargetClient } from '../target/client.js';
import { evicts, usableMemory } from '../target/room.js';
import { problem, warning } from './findings.js';
import { asOnTarget, bytesOf, sampleKeys } from './key-sample.js';
import type { SampledKey } from './key-sample.js';
import type { Sides } from './sides.js';

/** A set of the ledger is an array of integers up to `set-max-intset-entries`, and then a hash table. */
const LEDGER = { setBytes: 150, maxPacked: 512, packedEntryBytes: 9, entryBytes: 72 };

/** `copies` is how many the target has from an earlier run. */
export async function checkMemory(sides: Sides, copies: number, allowEviction: boolean): Promise<CutoverFinding[]> {
  const masters = await sides.target.masters();
  const needs = masters.some(({ info }) => info.maxMemory > 0) ? await estimateNeeds(sides, copies) : undefined;
  return masters.flatMap(({ address, info }) => {
    if (!info.fields.has('maxmemory')) {
      const message = `${sides.target.describe(address)} does not tell its memory, so nothing shows whether the keys fit, or it evicts`;
      return [warning('target-full', message, 'make sure that it has room for them')];
    }
    const [needed, free] = [needs?.get(address) ?? 0, usableMemory(info)];
    if (needed > free) {
      const message = `${sides.target.describe(address)} needs about ${formatBytes(needed)} for its keys, and has ${formatBytes(free)} free`;
      const hint = 'give it more memory or more masters; for a cache that evicts, add --allow-eviction';
      return [(allowEviction && evicts(info) ? warning : problem)('target-full', message, hint)];
    }
    if (!evicts(info) || allowEviction) return [];
    const message = `${sides.target.describe(address)} evicts keys when it is full (${info.fields.get('maxmemory_policy')}), and the run stops before that`;
    return [warning('target-evicts', message, 'leave it room to grow, or set its maxmemory-policy to noeviction')];
  });
}

/** Bytes by master. */
async function estimateNeeds(sides: Sides, copies: number): Promise<Map<string | undefined, number>> {
  const { target } = sides;
  const { keys, missedBytes } = await sampleKeys(sides);
  const needs = new Map<string | undefined, number>();
  const add = (hashSlot: number, bytes: number): void =>
    void needs.set(target.owners[hashSlot], (needs.get(target.owners[hashSlot]) ?? 0) + bytes);
  const toCopy: SampledKey[] = [];
  for (const database of new Set(keys.map((each) => each.database))) {
    const all = keys.filter((each) => each.database === database);
    const found =
      copies === 0
        ? []
        : await target.call(
            sides.databases.onTarget(database),
            all.map(({ key }) => ['EXISTS', key]),
          );
    const left = all.filter((_, index) => found[index] !== 1);
    for (const each of left) toCopy.push(each);
    if (target.access.ownsEveryKey) continue;
    const shareLeft = weightOf(left) / weightOf(all);
    spreadOverSlots(target, all, ({ weight }) => weight).forEach((count, hashSlot) =>
      add(hashSlot, ledgerBytes(count) * shareLeft),
    );
  }
  const missed = (missedBytes * bytesOf(toCopy)) / Math.max(1, bytesOf(keys));
  spreadOverSlots(target, await asOnTarget(sides, toCopy), ({ bytes, weight }) => bytes * weight).forEach(
    (bytes, hashSlot) => add(hashSlot, bytes + missed / target.sharding.count),
  );
  return needs;
}

function weightOf(keys: readonly SampledKey[]): number {
  return sum(keys.map(({ weight }) => weight));
}

/**
 * Sums by hash slot. The keys that a sampled one stands for are all over the slots, unless its tag is so common that it
 * was drawn again.
 */
function spreadOverSlots(
  { sharding }: TargetClient,
  keys: readonly SampledKey[],
  amountOf: (key: SampledKey) => number,
): Float64Array {
  const tags = keys.map(({ key }) => /^[^{]*\{([^}]+)\}/.exec(key.toString('latin1'))?.[1]);
  const drawn = new Map<string | undefined, number>();
  for (const tag of tags) if (tag !== undefined) drawn.set(tag, (drawn.get(tag) ?? 0) + 1);
  const sums = new Float64Array(sharding.count);
  let everywhere = 0;
  keys.forEach((each, index) => {
    const hashSlot = sharding.slotOf(each.key);
    if (each.weight === 1 || (drawn.get(tags[index]) ?? 0) > 1) sums[hashSlot] = (sums[hashSlot] ?? 0) + amountOf(each);
    else everywhere += amountOf(each);
  });
  return sums.map((amount) => amount + everywhere / sharding.count);
}

/** For a hash slot that is expected to have this many keys, which may be a fraction. */
function ledgerBytes(keys: number): number {
  const chanceOfAny = Number.isInteger(keys) ? Math.min(1, keys) : 1 - Math.exp(-keys);
  return chanceOfAny * LEDGER.setBytes + keys * (keys > LEDGER.maxPacked ? LEDGER.entryBytes : LEDGER.packedEntryBytes);
}
