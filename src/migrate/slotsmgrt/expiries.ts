/**
 * A key travels with its time to live, which the target adds to its own clock. An expiry near 2^63, which applications
 * use for "never", then overflows: the target answers OK, and drops the key. So such an expiry is brought forward first.
 */
import type { Context } from '../../clients/context.js';
import { isReplyError } from '../../clients/redis.js';
import type { RedisConnection } from '../../clients/redis.js';
import { asList, asNumber } from '../../clients/resp.js';
import type { Argument, Reply } from '../../clients/resp.js';
import type { ServerInfo } from '../../clients/server-info.js';
import { parseAddress } from '../../model/address.js';
import { shellWord } from '../../model/shell.js';
import { hasExpiries, scanSlots } from './slot-keys.js';
import type { SlotKeyCounts } from './slot-keys.js';

/** Some ten years before the last moment: room for any clock, and for an append-only file that is replayed later. */
const LATEST_SAFE_EXPIRY = '9223371700000000000';
const YEAR_MS = 365 * 24 * 3_600_000;
const PAGE_KEYS = 1000;

const BRING_FORWARD = `
local longest, changed = tonumber(ARGV[1]), 0
for _, key in ipairs(KEYS) do
  if redis.call('PTTL', key) > longest then changed = changed + redis.call('PEXPIREAT', key, ARGV[2]) end
end
return changed`;

const FIND_ENDING = `
local soon, positions = tonumber(ARGV[1]), {}
for position, key in ipairs(KEYS) do
  local ttl = redis.call('PTTL', key)
  if ttl >= 0 and ttl < soon then positions[#positions + 1] = position end
end
return positions`;

export class Expiries {
  /** How many scripts have been sent. */
  scripts = 0;
  hasChangedAny = false;
  private hasScripts: boolean | undefined;

  constructor(
    private readonly context: Pick<Context, 'report'>,
    private readonly server: RedisConnection,
  ) {}

  /** Whether `capExpiries` is one call, so that another can be pipelined behind it. */
  get isOneCall(): boolean {
    return this.hasScripts === true;
  }

  /** On a target it also repairs a key that has just overflowed, which lives until the server next samples it. */
  async capExpiries(database: number, keys: readonly Buffer[]): Promise<void> {
    const longest = Number(LATEST_SAFE_EXPIRY) + YEAR_MS - Date.now();
    const changed =
      (await this.byScript(database, BRING_FORWARD, keys, [longest, LATEST_SAFE_EXPIRY])) ??
      (await this.byCommands(database, keys, longest));
    if (asNumber(changed) === 0) return;
    this.hasChangedAny = true;
    this.context.report.warn(
      'some keys expire in 292 million years, which would overflow: they now expire 11 years sooner',
    );
  }

  /** Caps the expiries of a whole wave, since with the sync method a proxy moves any key that a client asks for. */
  async sweep({ slots, info }: SlotKeyCounts, betweenPages?: () => Promise<void>): Promise<void> {
    for (const database of new Set(slots.map((each) => each.database))) {
      if (!hasExpiries(info, database)) continue;
      const here = slots.filter((each) => each.database === database);
      for await (const { keys } of scanSlots(this.server, here, PAGE_KEYS)) {
        for (let start = 0; start < keys.length; start += PAGE_KEYS) {
          await this.capExpiries(database, keys.slice(start, start + PAGE_KEYS));
          await betweenPages?.();
        }
      }
    }
  }

  /** The keys that expire within `ms`. */
  async endingWithin(ms: number, database: number, keys: readonly Buffer[]): Promise<Buffer[]> {
    const positions = await this.byScript(database, FIND_ENDING, keys, [ms]);
    if (positions !== undefined) return asList(positions).map((position) => keys[asNumber(position) - 1] as Buffer);
    const ttls = await this.readTtls(database, keys);
    return keys.filter((_, index) => (ttls[index] ?? -1) >= 0 && (ttls[index] ?? -1) < ms);
  }

  private readTtls(database: number, keys: readonly Buffer[]): Promise<number[]> {
    return Promise.all(keys.map(async (key) => asNumber(await this.server.callIn(database, ['PTTL', key]))));
  }

  /** Undefined where the server runs no scripts. */
  private async byScript(
    database: number,
    script: string,
    keys: readonly Buffer[],
    args: readonly Argument[],
  ): Promise<Reply | undefined> {
    if (this.hasScripts === false) return undefined;
    const command = ['EVAL', script, keys.length, ...keys, ...args];
    this.scripts++;
    try {
      const reply = await this.server.callIn(database, command);
      this.hasScripts = true;
      return reply;
    } catch (error) {
      if (!isReplyError(error, /unknown command/i)) throw error;
      [this.hasScripts, this.scripts] = [false, 0];
      return undefined;
    }
  }

  private async byCommands(database: number, keys: readonly Buffer[], longest: number): Promise<number> {
    const { server } = this;
    const ttls = await this.readTtls(database, keys);
    const late = keys.filter((_, index) => (ttls[index] ?? -1) > longest);
    const bringForward = async (key: Buffer): Promise<void> => {
      const transaction = [['MULTI'], ['PTTL', key], ['PEXPIREAT', key, LATEST_SAFE_EXPIRY], ['EXEC']];
      const replies = await Promise.all(transaction.map((command) => server.callIn(database, command)));
      const ttl = asNumber(asList(replies.at(-1))[0]);
      // Put the expiry back if a client has changed it since the first look.
      if (ttl === -1) await server.callIn(database, ['PERSIST', key]);
      else if (ttl >= 0 && ttl <= longest) await server.callIn(database, ['PEXPIRE', key, ttl]);
    };
    await Promise.all(late.map(bringForward));
    return late.length;
  }
}

/** The file holds each arriving key with its time to live, which a restart counts from the start again. */
export function warnOfAppendOnlyFile(
  { report }: Pick<Context, 'report'>,
  source: ServerInfo,
  target: ServerInfo,
): void {
  if (target.fields.get('aof_enabled') !== '1') return;
  if (![...source.keyspace.keys()].some((database) => hasExpiries(source, database))) return;
  const { host, port } = parseAddress(target.address);
  report.warn(
    `a restart of ${target.address} from its append-only file would prolong the moved keys, and revive expired ones; ` +
      `after the move, run there and on its replicas: redis-cli -h ${shellWord(host)} -p ${port} BGREWRITEAOF`,
  );
}
