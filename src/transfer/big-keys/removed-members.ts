/**
 * Finds the members that range removals took from a sorted set, which its copy still has. A member's rank is higher in
 * the copy by the number of removed members before it. So this probes some ranks, and narrows to the stretches over
 * which that number grows. These are only guesses: each is looked up on the source before it is deleted.
 */
import { asList, asNumber } from '../../clients/redis.js';
import { PageSize } from '../redis/page-size.js';
import type { KeyEnds } from './key-ends.js';

/** A rank of the copy. `removedBefore` is undefined if its member is itself gone. */
interface Probe {
  readonly rank: number;
  readonly removedBefore: number | undefined;
}
type Stretch = readonly [low: Probe, high: Probe];

/** A stretch of this length is listed. */
const LISTED_RANKS = 64;
const PROBES_OF_A_STRETCH = 32;
const PAGES_OF_GUESSES = 4;

/** `pageCount` is how many members fill a page. */
export async function guessRemovedMembers(
  ends: KeyEnds,
  { length, surplus }: { readonly length: number; readonly surplus: number },
  pageCount: number,
): Promise<Buffer[]> {
  const listed = Math.min(LISTED_RANKS, pageCount);
  const mostStretches = Math.ceil((PAGES_OF_GUESSES * pageCount) / listed);
  const isShort = ([low, high]: Stretch): boolean => high.rank - low.rank <= listed;
  let stretches: Stretch[] = [
    [
      { rank: -1, removedBefore: 0 },
      { rank: length, removedBefore: surplus },
    ],
  ];
  while (!stretches.every(isShort)) {
    const ranks = stretches.map(([low, high]) => {
      const parts = Math.min(PROBES_OF_A_STRETCH, Math.ceil((high.rank - low.rank) / listed));
      return Array.from(
        { length: parts - 1 },
        (_, n) => low.rank + Math.round(((n + 1) * (high.rank - low.rank)) / parts),
      );
    });
    const probes = await probe(ends, ranks.flat(), pageCount);
    stretches = stretches
      .flatMap(([low, high], index) => {
        const points = [low, ...probes.splice(0, ranks[index]?.length), high];
        return points.slice(1).map((point, at): Stretch => [points[at] as Probe, point]);
      })
      .filter(([low, high]) => (high.removedBefore ?? Infinity) > (low.removedBefore ?? -Infinity))
      .slice(0, mostStretches);
  }
  const ranges = stretches.map(([low, high]) => [low.rank + 1, high.rank] as const);
  return (await list(ends, ranges, Math.floor(pageCount / listed))).flat();
}

async function probe(ends: KeyEnds, ranks: readonly number[], pageCount: number): Promise<Probe[]> {
  const probes: Probe[] = [];
  const size = new PageSize();
  while (probes.length < ranks.length) {
    const some = ranks.slice(probes.length, probes.length + pageCount);
    const found = await list(
      ends,
      some.map((rank) => [rank, rank]),
      pageCount,
    );
    for (let names = found.map(([name]) => name ?? Buffer.alloc(0)); names.length > 0;) {
      const replies = await ends.source.lookUp('ZRANK', ends.key, names, size);
      for (const reply of replies) {
        const rank = ranks[probes.length] as number;
        probes.push({ rank, removedBefore: reply === null ? undefined : rank - asNumber(reply) });
      }
      names = names.slice(replies.length);
    }
  }
  return probes;
}

async function list(
  { target, key }: KeyEnds,
  ranges: readonly (readonly [number, number])[],
  atOnce: number,
): Promise<Buffer[][]> {
  const members: Buffer[][] = [];
  while (members.length < ranges.length) {
    const commands = ranges.slice(members.length, members.length + atOnce).map((range) => ['ZRANGE', key, ...range]);
    members.push(...((await target.callAll(target.pageBytes, commands)).map(asList) as Buffer[][]));
  }
  return members;
}
