/** What a copy must know about a server before it reads from it or writes to it. */
import { isReplyError } from '../../clients/redis.js';
import type { RedisConnection } from '../../clients/redis.js';
import { asFields, asList, asNumber, asText } from '../../clients/resp.js';
import type { Argument, Reply } from '../../clients/resp.js';
import { canLoad, rank, readInfo } from '../../clients/server-info.js';
import type { ServerInfo } from '../../clients/server-info.js';

export const USUAL_LARGEST_VALUE = 512 * 1024 * 1024;
/** The settings that limit the size of one value in a command. The query buffer also holds what surrounds the value. */
const SIZE_LIMITS = [
  { setting: 'proto-max-bulk-len', defaultBytes: USUAL_LARGEST_VALUE, margin: 0 },
  { setting: 'client-query-buffer-limit', defaultBytes: 1024 * 1024 * 1024, margin: 32 * 1024 },
];
const MAX_PROBED_BYTES = 2 ** 32;
const LENGTHS_AT_ONCE = 40;
const NAMES_TRIED = 100;
const CLOCK_SAMPLES = 3;
/** A key that does not exist, on which to try commands. It is never written. */
const ABSENT_KEY = 'codis-admin:probe:absent';

export interface ClockOffset {
  /** How far the server's clock is ahead of ours. */
  readonly aheadMs: number;
  /** By how much `aheadMs` can be wrong. */
  readonly errorMs: number;
}

export interface ServerTraits {
  readonly address: string;
  readonly roundTripMs: number;
  readonly clock: ClockOffset;
  /** The setting that limits a value most. */
  readonly sizeLimit: {
    readonly setting: string;
    readonly bytes: number;
    readonly largestValue: number;
    /** False where there is no CONFIG, so that another limit may be lower. */
    readonly isKnown: boolean;
  };
  readonly hasScripts: boolean;
  readonly hasMemoryUsage: boolean;
  readonly hasExpireTime: boolean;
  /** Only the section `server`, which has the version. */
  readonly info: ServerInfo;
  readonly isCluster: boolean;
  readonly hasDump: boolean;
  readonly hasRestore: boolean;
  readonly hasStreams: boolean;
  /** XINFO STREAM FULL, which gives a stream with its groups in one reply. */
  readonly hasFullStreamInfo: boolean;
  readonly hasStreamCounters: boolean;
  readonly hasFieldExpiry: boolean;
  /** Types beyond the strings, collections and streams of Redis 5: those of a module, or of a later version. */
  readonly mayHaveOtherTypes: boolean;
  /** Their names. Undefined where the server does not tell. */
  readonly modules: readonly string[] | undefined;
  /** How many it has. Undefined where the server does not tell. */
  readonly databases: number | undefined;
}

export function loadsDumpsOf(target: ServerTraits, source: ServerTraits): boolean {
  return source.hasDump && target.hasRestore && canLoad(target.info, source.info);
}

/** Takes a few round trips, and changes nothing. */
export async function readTraits(connection: RedisConnection): Promise<ServerTraits> {
  const [timing, script, memoryUsage, expireTime, sizeLimit, values] = await Promise.all([
    measureClock(connection),
    attempt(connection, ['EVAL', 'return 1', 0]),
    attempt(connection, ['MEMORY', 'USAGE', ABSENT_KEY]),
    attempt(connection, ['PEXPIRETIME', ABSENT_KEY]),
    readSizeLimit(connection),
    readValueSupport(connection),
  ]);
  return {
    address: connection.address,
    ...timing,
    ...values,
    sizeLimit,
    hasScripts: script !== undefined,
    hasMemoryUsage: memoryUsage !== undefined,
    hasExpireTime: expireTime !== undefined,
  };
}

type ValueSupport = Omit<
  ServerTraits,
  'address' | 'roundTripMs' | 'clock' | 'sizeLimit' | 'hasScripts' | 'hasMemoryUsage' | 'hasExpireTime'
>;

async function readValueSupport(connection: RedisConnection): Promise<ValueSupport> {
  const [info, hasDump, hasRestore, hasFieldExpiry, moduleList, databases, clusterDatabases] = await Promise.all([
    readInfo(connection, 'server'),
    knows(connection, 'DUMP'),
    knows(connection, 'RESTORE'),
    knows(connection, 'HPEXPIREAT'),
    attempt(connection, ['MODULE', 'LIST']),
    attempt(connection, ['CONFIG', 'GET', 'databases']),
    attempt(connection, ['CONFIG', 'GET', 'cluster-databases']),
  ]);
  // A server that hides its version is taken to be a recent one.
  const isAtLeast = (version: string): boolean => info.version === '' || rank(info.version) >= rank(version);
  // Valkey lists its Lua engine as a module.
  const names = asList(moduleList).map((module) => asText(asFields(module).get('name')));
  const modules = moduleList === undefined && isAtLeast('4.0') ? undefined : names.filter((name) => name !== 'lua');
  const isCluster = ['redis_mode', 'server_mode'].some((name) => info.fields.get(name) === 'cluster');
  const count = isCluster ? clusterDatabases : databases;
  return {
    info,
    isCluster,
    hasDump,
    hasRestore,
    hasStreams: isAtLeast('5.0'),
    hasFullStreamInfo: isAtLeast('6.0'),
    hasStreamCounters: isAtLeast('7.0'),
    hasFieldExpiry,
    mayHaveOtherTypes: modules?.length !== 0 || isAtLeast('8.0'),
    modules,
    databases: count === undefined ? undefined : asNumber(asList(count)[1]) || (isCluster ? 1 : undefined),
  };
}

/** For a command that needs arguments, so that it does not run. */
function knows(connection: RedisConnection, name: string): Promise<boolean> {
  return connection.call([name]).then(Boolean, (error: unknown) => {
    if (!isReplyError(error)) throw error;
    return isReplyError(error, /wrong number of arguments/i);
  });
}

async function readSizeLimit(connection: RedisConnection): Promise<ServerTraits['sizeLimit']> {
  const limits = await Promise.all(
    SIZE_LIMITS.map(async ({ setting, defaultBytes, margin }) => {
      const reply = await attempt(connection, ['CONFIG', 'GET', setting]);
      const told = asNumber(asFields(reply).get(setting));
      const bytes = told || (setting === 'proto-max-bulk-len' && (await findLongestString(connection))) || defaultBytes;
      return { setting, bytes, largestValue: bytes - margin, isKnown: reply !== undefined };
    }),
  );
  return limits.reduce((lowest, limit) => (limit.largestValue < lowest.largestValue ? limit : lowest));
}

/**
 * For a server without CONFIG. GETBIT refuses an offset beyond the longest string, even of a key that does not exist.
 * Undefined if it is refused altogether.
 */
async function findLongestString(connection: RedisConnection): Promise<number | undefined> {
  const allows = (bytes: number, key: string): Promise<boolean> =>
    connection.call(['GETBIT', key, 8 * bytes - 1]).then(
      () => true,
      (error: unknown) => (isReplyError(error) ? false : Promise.reject(error as Error)),
    );
  const [usual, longer] = await Promise.all([0, 1].map((more) => allows(USUAL_LARGEST_VALUE + more, ABSENT_KEY)));
  if (usual && !longer) return USUAL_LARGEST_VALUE;
  // A cluster's node answers only for the keys of its own hash slots.
  const names = Array.from({ length: NAMES_TRIED }, (_, index) => `${ABSENT_KEY}:${index}`);
  const key = names[(await Promise.all(names.map((name) => allows(1, name)))).indexOf(true)];
  if (key === undefined) return undefined;
  let [allowed, refused] = [1, MAX_PROBED_BYTES];
  while (refused - allowed > 1) {
    const step = Math.ceil((refused - allowed) / LENGTHS_AT_ONCE);
    const lengths = Array.from({ length: LENGTHS_AT_ONCE - 1 }, (_, index) => allowed + (index + 1) * step);
    const answers = await Promise.all(lengths.map((bytes) => allows(bytes, key)));
    allowed += step * answers.filter(Boolean).length;
    refused = Math.min(refused, allowed + step);
  }
  return allowed;
}

/** Undefined if the server refuses the command. */
function attempt(connection: RedisConnection, command: readonly Argument[]): Promise<Reply | undefined> {
  return connection.call(command).catch((error: unknown) => {
    // A cluster's node that redirects a command has it.
    if (isReplyError(error, /^(MOVED|ASK)/)) return null;
    if (isReplyError(error)) return undefined;
    throw error;
  });
}

/** Reads the reply of TIME. */
export function millisecondsOf(time: Reply | undefined): number {
  const [seconds, microseconds] = asList(time);
  return asNumber(seconds) * 1000 + Math.floor(asNumber(microseconds) / 1000);
}

async function measureClock(connection: RedisConnection): Promise<Pick<ServerTraits, 'clock' | 'roundTripMs'>> {
  let best = { roundTripMs: Infinity, clock: { aheadMs: 0, errorMs: Infinity } };
  for (let sample = 0; sample < CLOCK_SAMPLES; sample++) {
    const sentAt = performance.now();
    const serverTime = millisecondsOf(await connection.call(['TIME']));
    const roundTripMs = performance.now() - sentAt;
    // Both clocks are read in whole milliseconds.
    const clock = { aheadMs: serverTime - (Date.now() - roundTripMs / 2), errorMs: roundTripMs / 2 + 1 };
    if (roundTripMs < best.roundTripMs) best = { roundTripMs, clock };
  }
  return best;
}
