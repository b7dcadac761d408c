/**
 * A key travels with its time to live, which the target adds to its own clock. An expiry near 2^63, which applications
 * use for "never", then overflows: the target answers OK, and drops the key. So such an expiry is brought forward first.
 */
import type { Context } from '../../live/context.js';
import { parseAddress } from '../../model/address.js';
import { shellWord } from '../../model/shell.js';
import { asList, asNumber, isReplyError } from '../../remote/redis.js';
import type { RedisConnection } from '../../remote/redis.js';
import type { ServerInfo } from '../../remote/server-info.js';
import { scanSlots } from './batches.js';
import { hasExpiries } from './holding.js';
import type { Holding } from './holding.js';

/** Some ten years before the last moment: room for any clock, and for an append-only file that is replayed later. */
const SAFE_MOMENT = '9223371700000000000';
const YEAR_MS = 365 * 24 * 3_600_000;
const PAGE_KEYS = 1000;

const BRING_FORWARD = `
local longest, changed = tonumber(ARGV[1]), 0
for _, key in ipairs(KEYS) do
  if redis.call('PTTL', key) > longest then changed = changed + redis.call('PEXPIREAT', key, ARGV[2]) end
end
return changed`;

export class Expiries {
  /** How many scripts have been sent. */
  scripts = 0;
  hasChangedAny = false;
  private hasScripts: boolean | undefined;

  constructor(
    private readonly context: Pick<Context, 'report'>,
    private readonly server: RedisConnection,
  ) {}

  /** Whether `makeSafe` is one call, so that another can be pipelined behind it. */
  get isOneCall(): boolean {
    return this.hasScripts === true;
  }

  /** On a target it also mends a key that has just overflowed, which lives until the server next samples it. */
  async makeSafe(database: number, keys: readonly Buffer[]): Promise<void> {
    const longest = Number(SAFE_MOMENT) + YEAR_MS - Date.now();
    const changed = (await this.byScript(database, keys, longest)) ?? (await this.byCommands(database, keys, longest));
    if (changed === 0) return;
    this.hasChangedAny = true;
    this.context.report.warn(
      'some keys expire in 292 million years, which would overflow: they now expire 11 years sooner',
    );
  }

  /** For a wave in sync, where a proxy moves any key that a client asks for. */
  async sweep({ slots, info }: Holding, betweenPages?: () => Promise<void>): Promise<void> {
    for (const database of new Set(slots.map((each) => each.database))) {
      if (!hasExpiries(info, database)) continue;
      const here = slots.filter((each) => each.database === database);
      for await (const { keys } of scanSlots(this.server, here, PAGE_KEYS)) {
        for (let start = 0; start < keys.length; start += PAGE_KEYS) {
          await this.makeSafe(database, keys.slice(start, start + PAGE_KEYS));
          await betweenPages?.();
        }
      }
    }
  }

  private async byScript(database: number, keys: readonly Buffer[], longest: number): Promise<number | undefined> {
    if (this.hasScripts === false) return undefined;
    const command = ['EVAL', BRING_FORWARD, keys.length, ...keys, longest, SAFE_MOMENT];
    this.scripts++;
    try {
      const changed = asNumber(await this.server.callIn(database, command));
      this.hasScripts = true;
      return changed;
    } catch (error) {
      if (!isReplyError(error, /unknown command/i)) throw error;
      [this.hasScripts, this.scripts] = [false, 0];
      return undefined;
    }
  }

  private async byCommands(database: number, keys: readonly Buffer[], longest: number): Promise<number> {
    const { server } = this;
    const ttls = await Promise.all(keys.map((key) => server.callIn(database, ['PTTL', key])));
    const late = keys.filter((_, index) => asNumber(ttls[index]) > longest);
    const bringForward = async (key: Buffer): Promise<void> => {
      const transaction = [['MULTI'], ['PTTL', key], ['PEXPIREAT', key, SAFE_MOMENT], ['EXEC']];
      const replies = await Promise.all(transaction.map((command) => server.callIn(database, command)));
      const ttl = asNumber(asList(replies.at(-1))[0]);
      // A client has given it another expiry since the first look.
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
