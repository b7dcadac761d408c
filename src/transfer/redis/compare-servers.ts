/** Compares a page of keys on two servers. Digests settle nearly all, and only the rest are read. */
import { LARGE_MARK, sameDigest } from '../../clients/digest.js';
import type { Difference, Page } from '../interfaces.js';
import { ValueComparer } from '../values/comparer.js';
import type { Verdict } from '../values/comparer.js';
import { serverSide } from '../values/side.js';
import { sameTtl, toleranceSince } from '../values/ttl.js';
import type { ServerKeyspace } from './server-keyspace.js';

const KINDS: Partial<Record<Verdict, Difference['kind']>> = {
  'only-first': 'missing',
  'only-second': 'extra',
  type: 'type',
  value: 'value',
  ttl: 'ttl',
};

export async function compareServers(source: ServerKeyspace, sink: ServerKeyspace, page: Page): Promise<Difference[]> {
  const start = performance.now();
  const [first, second] = await Promise.all([source.digest(page, true), sink.digest(page, true)]);
  const toleranceMs = toleranceSince(start);
  const areAllSame = first.digests.equals(second.digests) && !first.digests.includes(LARGE_MARK);
  if (areAllSame && first.ttls.length + second.ttls.length === 0) return [];
  // A key that is on neither has no TTL either.
  const ttlOf = (ttl = -1): number => Math.max(-1, ttl);
  const unsure = page.keys.filter(
    (_, at) =>
      !(areAllSame || sameDigest(first.digests, second.digests, at)) ||
      !sameTtl(ttlOf(first.ttls[at]), ttlOf(second.ttls[at]), toleranceMs),
  );
  const sides = [serverSide(source.connection, page.database), serverSide(sink.connection, page.database)] as const;
  return differencesOf(unsure, await new ValueComparer(...sides).compare(unsure));
}

/** Takes the verdict on each key, with the source as the first side. */
export function differencesOf(keys: readonly Buffer[], verdicts: readonly Verdict[]): Difference[] {
  return keys.flatMap((key, index) => {
    const kind = KINDS[verdicts[index] as Verdict];
    return kind === undefined ? [] : [{ key, kind }];
  });
}
