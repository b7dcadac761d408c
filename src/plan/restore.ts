import { isDeepStrictEqual } from 'node:util';
import type { Change } from '../model/change.js';
import { refused } from '../model/errors.js';
import { emptyTopology } from '../model/topology.js';
import type { Dump, Topology } from '../model/topology.js';

/**
 * Restores into a product that is empty, is as an interrupted restore of this dump left it, or agrees with the dump
 * wherever it can be read. Anything else may be a live cluster, whose proxies would keep their old routes.
 */
export function planRestore(topology: Topology, exists: boolean, dump: Dump, force = false): Change[] {
  const { product } = topology;
  const restore: Change[] = [{ kind: 'restore-metadata', product, dump }];
  const isCorrupt = topology.corrupt.length > 0;
  let firstGap: string | undefined;
  const wantedStages = stagesOf(dump);
  for (const [index, stored] of stagesOf(topology).entries()) {
    const wanted = wantedStages[index] ?? new Map<string, unknown>();
    for (const [name, record] of stored) {
      const difference = isDeepStrictEqual(record, wanted.get(name)) ? firstGap : name;
      if (difference === undefined) continue;
      if (force) return restore;
      throw refused(
        'product-not-empty',
        `product ${product} is not empty, and differs from the dump in ${difference}`,
        {
          hint: 'to replace its metadata with the dump, add --force; to go by what runs: codis-admin config rebuild',
        },
      );
    }
    // A corrupt node reads as a gap.
    if (!isCorrupt) firstGap ??= [...wanted.keys()].find((name) => !stored.has(name));
  }
  return exists && firstGap === undefined && !isCorrupt ? [] : restore;
}

/** The records that are not empty, by name, in the stages in which the store writes them. */
function stagesOf({ groups, slots, sentinels, journal, proxies }: Omit<Dump, 'siblings'>): Map<string, unknown>[] {
  const empty = emptyTopology('');
  const rest = new Map<string, unknown>();
  if (!isDeepStrictEqual(sentinels, empty.sentinels)) rest.set('the sentinels', sentinels);
  if (!isDeepStrictEqual(journal, empty.journal)) rest.set('the journal', journal);
  const usedSlots = slots.filter((slot) => !isDeepStrictEqual(slot, empty.slots[slot.id]));
  return [
    new Map(groups.map((group) => [`group ${group.id}`, group])),
    new Map(usedSlots.map((slot) => [`slot ${slot.id}`, slot])),
    rest,
    new Map(proxies.map((proxy) => [`proxy ${proxy.token}`, proxy])),
  ];
}
