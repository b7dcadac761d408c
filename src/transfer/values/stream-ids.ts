/** The id of a stream's entry, as one number that sorts as ids do. */
import { asList, asText } from '../../clients/redis.js';
import type { Reply } from '../../clients/redis.js';

export type StreamId = bigint;

const SEQUENCE_BITS = 64n;
export const LAST_ID: StreamId = 2n ** 128n - 1n;

export function parseId(text: Reply | undefined): StreamId {
  const [time = 0n, sequence = 0n] = asText(text).split('-').map(BigInt);
  return (time << SEQUENCE_BITS) + sequence;
}

/** Takes an entry of XRANGE or of XPENDING. */
export function idOf(entry: Reply | undefined): StreamId {
  return parseId(asList(entry)[0]);
}

export function formatId(id: StreamId): string {
  return `${id >> SEQUENCE_BITS}-${BigInt.asUintN(Number(SEQUENCE_BITS), id)}`;
}

export function byId(first: StreamId, second: StreamId): number {
  return Number(first > second) - Number(first < second);
}
