/** Stores keys on a destination, with their deadlines by its clock. */
import { parseAddress } from '../model/address.js';
import { failed } from '../model/errors.js';
import type { CodisError } from '../model/errors.js';
import { nameOf } from '../model/key-name.js';
import { formatBytes, sum } from '../model/quantities.js';
import { shellWord } from '../model/shell.js';
import { asList, asNumber } from '../remote/redis.js';
import type { Reply } from '../remote/redis.js';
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
/** A key this close to its deadline may be gone by the time it is read back. */
const ABOUT_TO_EXPIRE_MS = 2000;
const ANY_KEY = Buffer.alloc(0);

export class KeyWriter {
  constructor(
    readonly destination: Destination,
    private readonly sourceClock: Clock,
  ) {}

  get takesPacks(): boolean {
    return this.destination.direct !== undefined && this.destination.traitsFor(ANY_KEY).hasScripts;
  }

  /** With `readBack` it also makes sure that the keys exist, since a server can answer OK and store nothing. */
  async storePack(database: number, pack: Buffer, count: number, readBack: boolean): Promise<void> {
    await this.destination.admit?.(pack.length + count * KEY_OVERHEAD_BYTES);
    const command = ['EVAL', STORE_PACK, 0, pack, this.shiftFor(ANY_KEY), Number(readBack)];
    const [missing] = asList(await this.destination.direct?.call(database, command));
    if (Buffer.isBuffer(missing)) throw this.notKept(missing);
  }

  async store(database: number, values: readonly KeyValue[], readBack: boolean, timeoutMs?: number): Promise<void> {
    if (values.length === 0) return;
    await this.destination.admit?.(sum(values.map(({ key, value }) => key.length + value.length + KEY_OVERHEAD_BYTES)));
    const commands: KeyCommand[] = [];
    for (const { key, value, isDump, deadline } of values) {
      commands.push(isDump ? ['RESTORE', key, 0, value, 'REPLACE'] : ['SET', key, value]);
      if (deadline !== 'never') commands.push(this.expiryCommand(key, deadline));
    }
    const readings = readBack ? values.map(({ key }): KeyCommand => ['EXISTS', key]) : [];
    const replies = (await this.send(database, commands.concat(readings), timeoutMs)).slice(commands.length);
    // The time is read now, since the destination may have taken long.
    const soon = Date.now() + this.sourceClock.aheadMs + ABOUT_TO_EXPIRE_MS;
    const isLasting = ({ deadline }: KeyValue): boolean => deadline === 'never' || deadline > soon;
    const missing = values.find((value, index) => readBack && asNumber(replies[index]) === 0 && isLasting(value));
    if (missing !== undefined) throw this.notKept(missing.key);
  }

  expiryCommand(key: Buffer, deadline: bigint): KeyCommand {
    return ['PEXPIREAT', key, shiftedDeadline(deadline, this.shiftFor(key))];
  }

  /** A server answers a value over its limit by closing the connection, which names nothing. So none is sent. */
  send(database: number, commands: readonly KeyCommand[], timeoutMs?: number): Promise<Reply[]> {
    for (const command of commands) {
      for (const part of command) {
        if (typeof part !== 'object' || this.fits(keyOf(command), part.length)) continue;
        return Promise.reject(this.tooLarge(keyOf(command), part.length));
      }
    }
    return this.destination.send(database, commands, timeoutMs);
  }

  fits(key: Buffer, bytes: number): boolean {
    return bytes <= ALWAYS_FITS_BYTES || bytes <= this.destination.traitsFor(key).sizeLimit.largestValue;
  }

  tooLarge(key: Buffer, bytes: number): CodisError {
    return keyTooLarge(this.destination.traitsFor(key), key, bytes);
  }

  private shiftFor(key: Buffer): number {
    return clockShiftMs(this.sourceClock, this.destination.traitsFor(key).clock);
  }

  private notKept(key: Buffer): CodisError {
    return failed('copy-differs', `${this.destination.name} accepted key ${nameOf(key)}, but does not have it`, {
      hint: 'the source is intact; find out what deletes keys on the target',
    });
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
