/** Stores keys on a destination, with their deadlines by its clock. */
import type { Reply } from '../../clients/redis.js';
import { parseAddress } from '../../model/address.js';
import { failed, messageOf } from '../../model/errors.js';
import type { CodisError } from '../../model/errors.js';
import { nameOf } from '../../model/key-name.js';
import { formatBytes, sum } from '../../model/quantities.js';
import { shellWord } from '../../model/shell.js';
import { clockShiftMs, shiftedDeadline } from './deadlines.js';
import { keyOf } from './destination.js';
import type { Destination, KeyCommand } from './destination.js';
import type { KeyValue } from './key-reader.js';
import { STORE_PACK } from './scripts.js';
import type { Clock, ServerTraits } from './server-traits.js';

/** What a key costs a server beyond its bytes. */
const KEY_OVERHEAD_BYTES = 100;
/** No server can be set to refuse a value of this size. */
const ALWAYS_FITS_BYTES = 1_000_000;
const ANY_KEY = Buffer.alloc(0);

export class KeyWriter {
  constructor(
    readonly destination: Destination,
    private readonly sourceClock: Clock,
  ) {}

  get takesPacks(): boolean {
    return this.destination.direct !== undefined && this.destination.traitsFor(ANY_KEY).hasScripts;
  }

  async storePack(database: number, pack: Buffer, count: number): Promise<void> {
    await this.destination.admit?.(pack.length + count * KEY_OVERHEAD_BYTES);
    await this.destination.direct?.call(database, ['EVAL', STORE_PACK, 0, pack, this.shiftFor(ANY_KEY)]);
  }

  async store(database: number, values: readonly KeyValue[], timeoutMs?: number): Promise<void> {
    if (values.length === 0) return;
    await this.destination.admit?.(sum(values.map(({ key, value }) => key.length + value.length + KEY_OVERHEAD_BYTES)));
    const commands: KeyCommand[] = [];
    for (const { key, value, isDump, deadline } of values) {
      commands.push(isDump ? ['RESTORE', key, 0, value, 'REPLACE'] : ['SET', key, value]);
      if (deadline !== 'never') commands.push(this.expiryCommand(key, deadline));
    }
    await this.send(database, commands, timeoutMs);
  }

  expiryCommand(key: Buffer, deadline: bigint): KeyCommand {
    return ['PEXPIREAT', key, shiftedDeadline(deadline, this.shiftFor(key))];
  }

  /** A server answers a value over its limit by closing the connection, which names nothing. So none is sent. */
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
    return failed('key-too-large', `key ${nameOf(key)} has a value of ${formatBytes(bytes)}, and ${refusal}`, {
      hint: `raise proto-max-bulk-len and client-query-buffer-limit there to ${2 * bytes}`,
      cause,
    });
  }

  fits(key: Buffer, bytes: number): boolean {
    return bytes <= ALWAYS_FITS_BYTES || bytes <= this.destination.traitsFor(key).sizeLimit.largestValue;
  }

  tooLarge(key: Buffer, bytes: number): CodisError {
    return keyTooLarge(this.destination.traitsFor(key), key, bytes);
  }

  shiftFor(key: Buffer): number {
    return clockShiftMs(this.sourceClock, this.destination.traitsFor(key).clock);
  }
}

export function keyTooLarge(
  { address, sizeLimit }: Pick<ServerTraits, 'address' | 'sizeLimit'>,
  key: Buffer,
  bytes: number,
): CodisError {
  const { host, port } = parseAddress(address);
  const limit = `${sizeLimit.setting} of ${formatBytes(sizeLimit.bytes)}`;
  const raise = `redis-cli -h ${shellWord(host)} -p ${port} CONFIG SET ${sizeLimit.setting} ${2 * bytes}`;
  return failed('key-too-large', `key ${nameOf(key)} takes ${formatBytes(bytes)}, over the ${limit} on ${address}`, {
    hint: `raise it there and on its replicas: ${raise}`,
  });
}
