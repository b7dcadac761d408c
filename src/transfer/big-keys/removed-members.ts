/**
 * Finds the members that a range removal took from a sorted set, which its copy still has. These are only guesses: each
 * is looked up on the source before it is deleted, and the two lengths show whether any is left.
 */
import { asList, asNumber } from '../../remote/redis.js';
import type { Reply } from '../../remote/redis.js';
import type { KeyCommand } from '../destination.js';
import type { ScoreRange } from '../feeds/feed.js';
import type { Call } from '../member-reader.js';

type Send = (commands: readonly KeyCommand[]) => Promise<Reply[]>;

const MOST_GUESSES = 2000;
const PROBES = 64;

export async function membersInRanges(target: Send, key: Buffer, ranges: readonly ScoreRange[]): Promise<Buffer[]> {
  if (ranges.length === 0) return [];
  const each = Math.ceil(MOST_GUESSES / ranges.length);
  const pages = await target(ranges.map(({ min, max }) => ['ZRANGEBYSCORE', key, min, max, 'LIMIT', 0, each]));
  return pages.flatMap(asList) as Buffer[];
}

/**
 * A member's rank is higher in the copy by the number of removed members before it. So this probes some ranks, and
 * narrows to the stretch over which that number grows most, until a probe hits a removed member or the stretch is short.
 */
export async function membersByRank(
  source: Call,
  target: Send,
  key: Buffer,
  { length, surplus }: { readonly length: number; readonly surplus: number },
): Promise<Buffer[]> {
  const reach = Math.min(surplus + PROBES, MOST_GUESSES / 2);
  const list = async (first: number, last: number): Promise<Buffer[]> =>
    asList((await target([['ZRANGE', key, Math.max(0, first), last]]))[0]) as Buffer[];
  let [low, high] = [
    { rank: -1, removedBefore: 0 },
    { rank: length, removedBefore: surplus },
  ];
  while (high.rank - low.rank > 2 * reach) {
    const stride = (high.rank - low.rank - 2) / (PROBES - 1);
    const ranks = Array.from({ length: PROBES }, (_, index) => low.rank + 1 + Math.round(index * stride));
    const probes = await target(ranks.map((rank) => ['ZRANGE', key, rank, rank]));
    const sourceRanks = await Promise.all(
      probes.map((probe) => source(['ZRANK', key, (asList(probe)[0] as Buffer | undefined) ?? ''])),
    );
    const removed = ranks[sourceRanks.indexOf(null)];
    if (removed !== undefined) return list(removed - reach, removed + reach);
    const points = [low, ...ranks.map((rank, at) => ({ rank, removedBefore: rank - asNumber(sourceRanks[at]) })), high];
    const growths = points.slice(1).map((point, at) => point.removedBefore - (points[at]?.removedBefore ?? 0));
    const steepest = growths.indexOf(Math.max(...growths));
    [low = low, high = high] = points.slice(steepest);
  }
  return list(low.rank, high.rank);
}
