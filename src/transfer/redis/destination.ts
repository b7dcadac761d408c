/** Where a copy puts its keys (one server, or a cluster), and the writer that stores them there. */
import type { Headroom } from '../../clients/headroom.js';
import { ownScript, REPLICATE_EFFECTS } from '../../clients/lua.js';
import type { Argument, Reply } from '../../clients/resp.js';
import { CLEAR_COPY_FUNCTION, clearCopy, DROP_COPY } from '../../deletion/target-copies.js';
import { failed, messageOf } from '../../model/errors.js';
import type { CodisError } from '../../model/errors.js';
import { describeKey } from '../../model/keys.js';
import { formatBytes, sum } from '../../model/quantities.js';
import { clockShiftMs, shiftedExpireTime } from './expiry.js';
import type { Encoding, KeyValue, PackedStrings } from './key-reader.js';
import { describeTooLarge } from './large-values.js';
import { bytesIn } from './page-reader.js';
import type { MemberType } from './page-reader.js';
import { loadsDumpsOf } from './server-traits.js';
import type { ServerTraits } from './server-traits.js';
import { keyUnsupported, takesAnyDump, whyUnsupported } from './unsupported-keys.js';
import { ADD_FUNCTION, commandsOf, WORDS_PER_CALL } from './value-commands.js';
import type { Contents, KeyCommand } from './value-commands.js';

export type { KeyCommand };

/** Any other word before the key is text or a number. */
export function keyOf(command: KeyCommand): Buffer {
  return typeof command[1] === 'object' ? command[1] : (command.find((word) => typeof word === 'object') as Buffer);
}

export interface Destination {
  /** What errors call it. */
  readonly name: string;

  /**
   * Pipelines the commands, and gives their replies in order. Those that name the same key run in order. Several calls
   * may be under way at once. An error reply fails the call, with code `redis-error`.
   */
  send(database: number, commands: readonly KeyCommand[], timeoutMs?: number): Promise<Reply[]>;

  /** Deletes copies whose originals are gone or about to be copied again. A key may not exist. */
  deleteKeys(database: number, keys: readonly Buffer[]): Promise<void>;
  deleteMembers(database: number, key: Buffer, type: MemberType, members: readonly Buffer[]): Promise<void>;

  /** The clock and the limits of the server that takes this key. Asked only for keys that expire or are large. */
  traitsFor(key: Buffer): ServerTraits;

  /** For several servers: those of each. */
  readonly allTraits?: readonly ServerTraits[];

  /** Called before a batch is stored. Throws if there is no room for it. */
  admit?(bytes: number): Promise<void>;

  /** Present for a single server. It keeps commands and replies within the server's free memory. */
  readonly room?: Headroom;
  /** A faster way than `send` for a first copy of strings that never expire, where there is no `direct`. */
  readonly storeStrings?: (database: number, strings: PackedStrings) => Promise<void>;

  /** An earlier run may have left copies, so a big key is compared and repaired before it is copied anew. */
  readonly hasEarlierCopies?: boolean;

  /**
   * Present where a key must stay whole until its new value is. Gives an unused name on the key's server, under which
   * to build that; or undefined if the server cannot rename it.
   */
  readonly stage?: (database: number, key: Buffer) => Promise<Buffer | undefined>;

  /** The destination is a cache that may drop keys, so a missing key is no error. */
  readonly mayEvict?: boolean;

  /** Present when the destination is a single stock server, which allows faster ways than `send`. */
  readonly direct?: DirectConnection;
}

export interface DirectConnection {
  /** Sends any command. It is pipelined behind earlier calls of `send`. */
  call(database: number, command: readonly Argument[]): Promise<Reply>;
}

/** What a key costs a server beyond its bytes. */
const KEY_OVERHEAD_BYTES = 100;
/** No server can be set to refuse a value of this size. */
const ALWAYS_FITS_BYTES = 1_000_000;
const ANY_KEY = Buffer.alloc(0);
const KEY_HAS_LEFT = /non local key|not stable/;
const UNKNOWN_TO_SERVER = /unknown|syntax|wrong number|permission|can't run/i;

/** Takes a pack, and the milliseconds to add to each expire time. */
export const STORE_PACK = ownScript(`
${REPLICATE_EFFECTS}${CLEAR_COPY_FUNCTION}${ADD_FUNCTION}
local call = redis.call
local lasting, rest = cmsgpack.unpack(ARGV[1])
local shift = tonumber(ARGV[2])
if #lasting > 0 then call('MSET', unpack(lasting)) end
for n = 1, #rest, 4 do
  if rest[n + 3] == 0 then
    call('SET', rest[n], rest[n + 1])
  elseif rest[n + 3] == 1 then
    call('RESTORE', rest[n], 0, rest[n + 1], 'REPLACE')
  else
    clearCopy(rest[n])
    add(rest[n], rest[n + 3], rest[n + 1])
  end
  if rest[n + 2] > 0 then call('PEXPIREAT', rest[n], string.format('%.0f', rest[n + 2] + shift)) end
end`);

/**
 * Takes a key, and for each command its number of words, then the words. The key is built whole or left absent. Returns
 * a command's error as text, so that the caller can tell which key of a batch it belongs to.
 */
const buildScript = (prelude: string): string =>
  ownScript(`
${prelude}${CLEAR_COPY_FUNCTION}
clearCopy(KEYS[1])
local at = 1
while at <= #ARGV do
  local last = at + ARGV[at]
  local reply = redis.pcall(unpack(ARGV, at + 1, last))
  if type(reply) == 'table' and reply.err then
    if at > 1 then ${DROP_COPY} end
    return reply.err:find('OOM') and reply or reply.err
  end
  at = last + 1
end`);
export const BUILD_KEY = buildScript(REPLICATE_EFFECTS);
/** A cluster would send the prelude's message to every node, for each key. */
const BUILD_KEY_IN_CLUSTER = buildScript('');

/** Stores keys on a destination, with their expire times shifted to its clock. */
export class KeyWriter {
  constructor(
    readonly destination: Destination,
    private source: ServerTraits,
  ) {}

  get takesPacks(): boolean {
    return this.destination.direct !== undefined && this.destination.traitsFor(ANY_KEY).hasScripts;
  }

  /** The masters of a cluster can differ in version, as during an upgrade. */
  encodingFor(keys: readonly Buffer[]): Encoding {
    const { destination, source } = this;
    // Most clusters have one version, and then no key needs to be hashed.
    if (destination.allTraits?.every((target) => takesAnyDump(source, target))) return 'dumps';
    const targets = new Set((destination.direct ? keys.slice(0, 1) : keys).map((key) => destination.traitsFor(key)));
    return [...targets].every((target) => takesAnyDump(source, target)) ? 'dumps' : 'commands';
  }

  /** For when a dump is refused although the versions fit, as by an ACL, or by a service with a format of its own. */
  stopUsingDumps(): void {
    this.source = { ...this.source, hasDump: false };
  }

  takesDumpOf(key: Buffer): boolean {
    return loadsDumpsOf(this.destination.traitsFor(key), this.source);
  }

  /** Fails, and names the key, if the destination cannot hold a value of this kind. */
  requireSupported(database: number, value: { key: Buffer; type: string; hasExpiringFields?: boolean }): void {
    const reason = whyUnsupported(this.source, this.destination.traitsFor(value.key), value);
    if (reason !== undefined) throw keyUnsupported({ database, key: value.key, reason });
  }

  async storePack(database: number, pack: Buffer, count: number): Promise<void> {
    await this.destination.admit?.(pack.length + count * KEY_OVERHEAD_BYTES);
    await this.destination.direct?.call(database, ['EVAL', STORE_PACK, 0, pack, this.shiftFor(ANY_KEY)]);
  }

  async store(database: number, values: readonly KeyValue[], timeoutMs?: number): Promise<void> {
    if (values.length === 0) return;
    await this.destination.admit?.(sum(values.map(({ key, value }) => key.length + value.length + KEY_OVERHEAD_BYTES)));
    const commands: KeyCommand[] = [];
    for (const { key, value, isDump, expireTime } of values) {
      commands.push(isDump ? ['RESTORE', key, 0, value, 'REPLACE'] : ['SET', key, value]);
      if (expireTime !== 'never') commands.push(this.expiryCommand(key, expireTime));
    }
    await this.send(database, commands, timeoutMs);
  }

  /** Replaces each key with a value that commands build, in one step where the server runs scripts. */
  async build(database: number, values: readonly Contents[], timeoutMs?: number): Promise<void> {
    if (values.length === 0) return;
    const { destination } = this;
    await destination.admit?.(
      sum(values.map(({ key, elements }) => bytesIn([key, elements as Reply[]]) + KEY_OVERHEAD_BYTES)),
    );
    const commands = values.flatMap((contents) => this.replacement(contents));
    const failures = await this.sendScripts(database, commands, timeoutMs);
    // While a cluster moves a hash slot, a key that is deleted cannot be created again on its old node. Now that it is
    // gone, the script is redirected.
    const cleared = failures.filter(({ cause }) => KEY_HAS_LEFT.test(cause)).map(({ command }) => command);
    const [failure] = [
      ...failures.filter(({ cause }) => !KEY_HAS_LEFT.test(cause)),
      ...(cleared.length > 0 ? await this.sendScripts(database, cleared, timeoutMs) : []),
    ];
    if (failure === undefined) return;
    const { command, cause } = failure;
    const message = `key ${describeKey(keyOf(command))} cannot be built: ${destination.name} answered ${cause}`;
    if (!UNKNOWN_TO_SERVER.test(cause)) throw failed('redis-error', message, { cause });
    throw failed('key-unsupported', message, { hint: 'use a newer target, or allow it those commands', cause });
  }

  /** Gives the scripts that could not build their key. */
  private async sendScripts(
    database: number,
    commands: readonly KeyCommand[],
    timeoutMs?: number,
  ): Promise<{ command: KeyCommand; cause: string }[]> {
    const replies = await this.send(database, commands, timeoutMs);
    return commands.flatMap((command, index) => {
      const reply = replies[index];
      return command[0] === 'EVAL' && Buffer.isBuffer(reply) ? [{ command, cause: reply.toString() }] : [];
    });
  }

  private replacement(contents: Contents): KeyCommand[] {
    const { key, expireTime } = contents;
    const { hasScripts, hasStreamCounters, isCluster } = this.destination.traitsFor(key);
    const commands = commandsOf(contents, { shiftMs: this.shiftFor(key), hasStreamCounters });
    if (expireTime !== 'never') commands.push(this.expiryCommand(key, expireTime));
    // Only an entry of a stream can have more words than Lua passes on.
    if (!hasScripts || commands.some(({ length }) => length > WORDS_PER_CALL + 2)) return [clearCopy(key), ...commands];
    const call: Argument[] = ['EVAL', isCluster ? BUILD_KEY_IN_CLUSTER : BUILD_KEY, 1, key];
    for (const command of commands) call.push(command.length, ...command);
    return [call as unknown as KeyCommand];
  }

  expiryCommand(key: Buffer, expireTime: bigint): KeyCommand {
    return ['PEXPIREAT', key, shiftedExpireTime(expireTime, this.shiftFor(key))];
  }

  /**
   * A server answers a value over its limit by closing the connection without a reason, so such a value is never sent.
   */
  async send(database: number, commands: readonly KeyCommand[], timeoutMs?: number): Promise<Reply[]> {
    let largest: { key: Buffer; bytes: number } | undefined;
    for (const command of commands) {
      for (const part of command) {
        if (typeof part !== 'object' || part.length <= (largest?.bytes ?? ALWAYS_FITS_BYTES)) continue;
        largest = { key: keyOf(command), bytes: part.length };
        if (!this.fits(largest.key, largest.bytes)) throw this.tooLarge(largest.key, largest.bytes);
      }
    }
    try {
      return await this.destination.send(database, commands, timeoutMs);
    } catch (error) {
      // A server without CONFIG does not tell its limit.
      const isRefused = /invalid bulk length|closed|reset|EPIPE|ECONNRESET/i.test(messageOf(error));
      if (largest === undefined || !isRefused) throw error;
      if (this.destination.traitsFor(largest.key).sizeLimit.isKnown) throw error;
      throw this.refusedSize(largest.key, largest.bytes, error);
    }
  }

  refusedSize(key: Buffer, bytes: number, cause: unknown): CodisError {
    const refusal = `${this.destination.name} did not take it: ${messageOf(cause)}`;
    return failed('key-too-large', `key ${describeKey(key)} has a value of ${formatBytes(bytes)}, and ${refusal}`, {
      hint: `raise proto-max-bulk-len and client-query-buffer-limit there to ${2 * bytes}`,
      cause,
    });
  }

  fits(key: Buffer, bytes: number): boolean {
    return bytes <= ALWAYS_FITS_BYTES || bytes <= this.destination.traitsFor(key).sizeLimit.largestValue;
  }

  tooLarge(key: Buffer, bytes: number): CodisError {
    const { reason, hint } = describeTooLarge(this.destination.traitsFor(key), bytes);
    return failed('key-too-large', `key ${describeKey(key)} ${reason}`, { hint });
  }

  shiftFor(key: Buffer): number {
    return clockShiftMs(this.source.clock, this.destination.traitsFor(key).clock);
  }
}
