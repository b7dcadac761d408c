/** Clients that keep writing, and that know what every reply must be. */
import { setTimeout as sleep } from 'node:timers/promises';
import type { Redis } from 'ioredis';
import { slotOfKey } from '../../src/model/slots.js';
import { onCleanup } from './cleanup.js';
import type { RedisEndpoint } from './servers.js';
import { waitFor } from './wait.js';

export const TRAFFIC_PREFIX = 'traffic:';

export interface TrafficOptions {
  /** Also run a script that increments three keys of one hash tag. */
  readonly scripts?: boolean;
  readonly seed?: number;
  /** Each has its own keys and one request in flight. Default: 6. */
  readonly clients?: number;
  /** Default: 0, 3 and 15. */
  readonly databases?: readonly number[];
  /** Use only keys of these slots. */
  readonly slots?: readonly number[];
  /** Between one client's requests. Default: 1. */
  readonly pauseMs?: number;
}

export interface TrafficReport {
  readonly operations: number;
  /** Replies that contradict an acknowledged write. Expect `[]`. */
  readonly wrong: string[];
  /** Requests that failed. Such a write may or may not have been applied, and both are accepted afterwards. */
  readonly errors: string[];
  /** The longest wait for a reply. */
  readonly longestMs: number;
}

export interface Traffic {
  /** Resolves after this many more replies. */
  progress(operations?: number): Promise<void>;
  /** Ends the traffic, and reads every key back. */
  stop(): Promise<TrafficReport>;
}

type Value = string | null;

/** A request, with its reply and the keys' new value for each value that they may have now. */
interface Operation {
  readonly keys: readonly string[];
  readonly command: readonly [string, ...string[]];
  readonly reply: (before: Value) => unknown;
  readonly after: (before: Value) => Value;
}

const TAGS_PER_CLIENT = 100;
const INCREMENT_ALL = "local r = {} for i, key in ipairs(KEYS) do r[i] = redis.call('incr', key) end return r";

export function seededRandom(seed: number): (below: number) => number {
  let state = seed;
  return (below) => {
    state = (Math.imul(state, 1664525) + 1013904223) >>> 0;
    return Math.floor((state / 2 ** 32) * below);
  };
}

function read(key: string): Operation {
  return { keys: [key], command: ['GET', key], reply: (before) => before, after: (before) => before };
}

function chooseOperation(stem: string, choice: number, fresh: string): Operation {
  const next = (before: Value): number => Number(before) + 1;
  const incremented = (before: Value): Value => `${next(before)}`;
  const [counter, value] = [`${stem}counter`, `${stem}value`];
  if (choice < 3) return { keys: [counter], command: ['INCR', counter], reply: next, after: incremented };
  if (choice < 5) return { keys: [value], command: ['SET', value, fresh], reply: () => 'OK', after: () => fresh };
  if (choice < 6)
    return { keys: [value], command: ['DEL', value], reply: (before) => +(before !== null), after: () => null };
  if (choice < 8) return read(value);
  const keys = ['a', 'b', 'c'].map((name) => stem + name);
  const reply = (before: Value): number[] => keys.map(() => next(before));
  return { keys, command: ['EVAL', INCREMENT_ALL, '3', ...keys], reply, after: incremented };
}

function chooseTags(owner: string, slots?: readonly number[]): string[] {
  const tags: string[] = [];
  for (
    let n = 0;
    tags.length < (slots === undefined ? TAGS_PER_CLIENT : Math.min(TAGS_PER_CLIENT, 5 * slots.length));
    n++
  ) {
    if (slots?.includes(slotOfKey(Buffer.from(`${owner}.${n}`))) ?? true) tags.push(`${owner}.${n}`);
  }
  return tags;
}

let runs = 0;

/** Starts seeded INCR, SET, DEL and GET requests. Each goes to any of the proxies, so they must all agree. */
export function startTraffic(proxies: readonly RedisEndpoint[], options: TrafficOptions = {}): Traffic {
  const { scripts = false, seed = 1, clients = 6, databases = [0, 3, 15], slots, pauseMs = 1 } = options;
  const report = { operations: 0, wrong: [] as string[], errors: [] as string[], longestMs: 0 };
  const run = runs++;
  let stopping = false;

  async function runClient(id: number): Promise<void> {
    const random = seededRandom(seed * 7919 + id);
    const db = databases[id % databases.length];
    const tags = chooseTags(`${run}.${id}`, slots);
    const connections: Redis[] = [];
    /** The values that each key may have: one, unless a write to it failed. */
    const model = new Map<string, Value[]>();

    async function perform({ keys, command: [name, ...args], reply, after }: Operation): Promise<void> {
      const via = random(proxies.length);
      if ((connections[via]?.status ?? 'end') === 'end') connections[via] = proxies[via]!.connect(db);
      const before = model.get(keys[0]!) ?? [null];
      const what = `${name} ${keys[0]} in database ${db} through proxy ${via}`;
      const started = performance.now();
      let possible: Value[];
      try {
        const actual = JSON.stringify(await connections[via]!.call(name, args));
        const matching = before.filter((value) => JSON.stringify(reply(value)) === actual);
        if (matching.length === 0)
          report.wrong.push(`${what} gave ${actual}, not ${JSON.stringify(before.map(reply))}`);
        possible = (matching.length > 0 ? matching : before).map(after);
        report.operations++;
      } catch (error) {
        report.errors.push(`${what}: ${(error as Error).message}`);
        possible = [...before, ...before.map(after)];
        if (!stopping) await sleep(20);
      }
      report.longestMs = Math.max(report.longestMs, performance.now() - started);
      for (const key of keys) model.set(key, [...new Set(possible)]);
    }

    for (let n = 0; !stopping; n++) {
      const stem = `${TRAFFIC_PREFIX}{${tags[random(tags.length)]}}:`;
      await perform(chooseOperation(stem, random(scripts ? 11 : 8), `v${n}`));
      if (pauseMs > 0) await sleep(pauseMs);
    }
    for (const key of [...model.keys()]) await perform(read(key));
    for (const connection of connections) connection?.disconnect();
  }

  const finished = Promise.all(Array.from({ length: clients }, (_, id) => runClient(id)));
  onCleanup(() => (stopping = true));
  return {
    async progress(operations = 200) {
      const goal = report.operations + operations;
      await waitFor(() => report.operations >= goal);
    },
    async stop() {
      stopping = true;
      await finished;
      return report;
    },
  };
}
