/**
 * The floor for a move that compares values: each page of small strings is listed, copied, compared and deleted.
 * It has no metadata, proxy, feed or check, and knows no other type and no TTL.
 */
import type { Redis } from 'ioredis';
import { packNames } from '../src/clients/lua.js';
import { slotOfKey } from '../src/model/slots.js';
import { MOVING_SLOTS } from './data.js';

const PAGE_KEYS = 1000;
const PAGES_IN_FLIGHT = 4;

const NAMES = 'local keys = cmsgpack.unpack(ARGV[1])';
const VALUES = "cmsgpack.pack(redis.call('MGET', unpack(keys)))";
const READ = `${NAMES} return ${VALUES}`;
const DIGEST = `${NAMES} return redis.sha1hex(${VALUES})`;
const DELETE = `${NAMES} return redis.call('DEL', unpack(keys))`;
const STORE = `${NAMES}
local values, words = cmsgpack.unpack(ARGV[2]), {}
for n = 1, #keys do words[2 * n - 1], words[2 * n] = keys[n], values[n] end
return redis.call('MSET', unpack(words))`;

async function* scan(source: Redis, ...command: [string, ...number[]]): AsyncGenerator<Buffer[]> {
  let cursor = '0';
  do {
    const [next, keys] = (await source.callBuffer(...command, cursor, 'COUNT', PAGE_KEYS)) as [Buffer, Buffer[]];
    cursor = String(next);
    yield keys;
  } while (cursor !== '0');
}

async function listMoving(source: Redis, listsSlots: boolean): Promise<Buffer[]> {
  const pages: Buffer[] = [];
  const add = (keys: Buffer[]): unknown => keys.length > 0 && pages.push(packNames(keys));
  if (listsSlots) {
    for (let slot = 0; slot < MOVING_SLOTS; slot++) for await (const keys of scan(source, 'SLOTSSCAN', slot)) add(keys);
  } else for await (const keys of scan(source, 'SCAN')) add(keys.filter((key) => slotOfKey(key) < MOVING_SLOTS));
  return pages;
}

export async function copyCompareAndPurge(source: Redis, target: Redis, listsSlots: boolean): Promise<void> {
  const pages = await listMoving(source, listsSlots);
  const forEachPage = async (work: (names: Buffer) => Promise<unknown>): Promise<unknown> => {
    const left = pages.values();
    const takeTurns = async (): Promise<void> => {
      for (const names of left) await work(names);
    };
    return Promise.all(Array.from({ length: PAGES_IN_FLIGHT }, takeTurns));
  };
  await forEachPage(async (names) =>
    target.eval(STORE, 0, names, (await source.callBuffer('EVAL', READ, 0, names)) as Buffer),
  );
  await forEachPage(async (names) => {
    const [original, copy] = await Promise.all([source, target].map((server) => server.eval(DIGEST, 0, names)));
    if (original !== copy) throw new Error('a copy differs');
  });
  await forEachPage((names) => source.eval(DELETE, 0, names));
}
