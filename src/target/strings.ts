/**
 * Most keys are small strings, so they get a path that makes no object for each. It only takes the usual case: whatever
 * else happens to a key, such as a redirection, is left to the caller's general path.
 */
import type { BulkReply, BulkRequest } from '../clients/bulk.js';
import { FRAME_BYTES, RespWriter } from '../clients/resp.js';
import { allEnded } from '../model/stop.js';
import type { PackedStrings } from '../transfer/redis/key-reader.js';
import type { TargetClient } from './client.js';
import { fingerprintOf } from './ledger.js';
import type { Ledger } from './ledger.js';

/** For two commands, beyond their keys and the value. */
const ROOM_PER_KEY = 10 * FRAME_BYTES;
const MAX_TAG_BYTES = 8;

const frames = (text: string): Buffer => Buffer.from(text.replaceAll(' ', '\r\n'));
const EXISTS = frames('*2 $6 EXISTS ');
const ABSENT = frames(':0 ');
const SADD = frames('*3 $4 SADD ');
const SET = frames('*4 $3 SET ');
const NX = frames('$2 NX ');
const CLAIMED_AND_SET = frames(':1 +OK ');
const GETRANGE = frames('*4 $8 GETRANGE ');
const FROM_START = frames('$1 0 ');
const PTTL = frames('*2 $4 PTTL ');
const NEVER_EXPIRES = frames(':-1 ');

/** Claims and creates each key, unless it exists. Gives the indexes of those that it did not create. */
export function createStrings(target: TargetClient, ledger: Ledger, strings: PackedStrings): Promise<number[]> {
  const { bytes } = strings;
  const nameBytes = ledger.nameOf(0).length + MAX_TAG_BYTES;
  const confirmAbsent: BulkStep = {
    write(indexes) {
      const request = new RespWriter(nameBytesOf(strings, indexes) + indexes.length * (EXISTS.length + FRAME_BYTES));
      for (const index of indexes) {
        request.raw(EXISTS);
        request.word(bytes, strings.keyStart(index), strings.keyEnd(index));
      }
      const expected = Buffer.alloc(indexes.length * ABSENT.length, ABSENT);
      return { frames: request.bytes, size: indexes.length, expected };
    },
    read: (indexes, answers) => indexes.filter((_, position) => answers[position] !== 0),
  };
  const create: BulkStep = {
    write(indexes, hashSlots, dataBytes) {
      const request = new RespWriter(dataBytes + indexes.length * (ROOM_PER_KEY + nameBytes));
      for (const index of indexes) {
        request.raw(SADD);
        request.word(ledger.nameOf(hashSlots[index] ?? 0));
        request.wholeNumber(fingerprintOf(bytes, strings.keyStart(index), strings.keyEnd(index)));
        request.raw(SET);
        request.word(bytes, strings.keyStart(index), strings.keyEnd(index));
        request.word(bytes, strings.valueStart(index), strings.valueEnd(index));
        request.raw(NX);
      }
      const expected = Buffer.alloc(indexes.length * CLAIMED_AND_SET.length, CLAIMED_AND_SET);
      return { frames: request.bytes, size: 2 * indexes.length, expected };
    },
    async read(indexes, answers) {
      const claimOf = (position: number): BulkReply | undefined => answers[2 * position];
      const isSet = (position: number): boolean => Buffer.isBuffer(answers[2 * position + 1]);
      const keysWhere = (test: (position: number) => boolean): Buffer[] =>
        indexes.filter((_, position) => test(position)).map((index) => strings.key(index));
      // A new claim on a key that was not created may be on someone else's.
      await ledger.withdraw(keysWhere((position) => claimOf(position) === 1 && !isSet(position)));
      const unclaimed = keysWhere((position) => claimOf(position) instanceof Error && isSet(position));
      await ledger.call(unclaimed.map((key) => ledger.entry('SADD', key)));
      return indexes.filter((_, position) => !isSet(position));
    },
  };
  return onEachMaster(target, ledger.database, strings, confirmAbsent, create);
}

/**
 * Gives the indexes of the strings that the target may not have exactly so. `noneExpire` spares the question for each
 * key's TTL.
 */
export function matchStrings(
  target: TargetClient,
  database: number,
  strings: PackedStrings,
  noneExpire: boolean,
): Promise<number[]> {
  const { bytes } = strings;
  const lengthOf = (index: number): number => strings.valueEnd(index) - strings.valueStart(index);
  // An empty string reads like a missing key.
  const asksTtl = (index: number): boolean => !noneExpire || lengthOf(index) === 0;
  const step: BulkStep = {
    write(indexes, _, dataBytes) {
      const request = new RespWriter(2 * nameBytesOf(strings, indexes) + indexes.length * ROOM_PER_KEY);
      const expected = new RespWriter(dataBytes + indexes.length * 2 * FRAME_BYTES);
      let size = indexes.length;
      for (const index of indexes) {
        // One byte more than it should have, so that a longer value shows and is never read whole.
        request.raw(GETRANGE);
        request.word(bytes, strings.keyStart(index), strings.keyEnd(index));
        request.raw(FROM_START);
        request.wholeNumber(lengthOf(index));
        expected.word(bytes, strings.valueStart(index), strings.valueEnd(index));
        if (!asksTtl(index)) continue;
        request.raw(PTTL);
        request.word(bytes, strings.keyStart(index), strings.keyEnd(index));
        expected.raw(NEVER_EXPIRES);
        size++;
      }
      return { frames: request.bytes, size, expected: expected.bytes };
    },
    read(indexes, answers) {
      let next = 0;
      return indexes.filter((index) => {
        const [value, ttl] = [answers[next++], asksTtl(index) ? answers[next++] : -1];
        return ttl !== -1 || !Buffer.isBuffer(value) || !value.equals(strings.value(index));
      });
    },
  };
  const match = (): Promise<number[]> => onEachMaster(target, database, strings, step);
  return target.room.forReads?.use(bytes.length, match) ?? match();
}

function nameBytesOf(strings: PackedStrings, indexes: readonly number[]): number {
  return indexes.reduce((bytes, index) => bytes + strings.keyEnd(index) - strings.keyStart(index), 0);
}

interface BulkStep {
  /** `dataBytes` is the size of these strings' names and values. */
  readonly write: (indexes: readonly number[], hashSlots: Uint16Array, dataBytes: number) => BulkRequest;
  /** Only if the answers may not be the expected ones. Gives the indexes that are left to do. */
  readonly read: (indexes: readonly number[], answers: readonly BulkReply[]) => number[] | Promise<number[]>;
}

/** A string that one step leaves goes to no later step. Gives the indexes of all that were left. */
async function onEachMaster(
  target: TargetClient,
  database: number,
  strings: PackedStrings,
  ...steps: readonly BulkStep[]
): Promise<number[]> {
  const hashSlots = new Uint16Array(strings.count);
  const shares = new Map<string | undefined, { indexes: number[]; dataBytes: number }>();
  for (let index = 0; index < strings.count; index++) {
    const hashSlot = (hashSlots[index] = target.sharding.slotOf(
      strings.bytes,
      strings.keyStart(index),
      strings.keyEnd(index),
    ));
    let share = shares.get(target.owners[hashSlot]);
    if (share === undefined) shares.set(target.owners[hashSlot], (share = { indexes: [], dataBytes: 0 }));
    share.indexes.push(index);
    share.dataBytes += strings.valueEnd(index) - strings.keyStart(index);
  }
  const left = [...shares].map(async ([master, { indexes, dataBytes }]) => {
    if (master === undefined) return indexes;
    const writer = await (await target.node(master)).writer(database);
    const dropped = new Set<number>();
    for (const { write, read } of steps) {
      const rest = dropped.size === 0 ? indexes : indexes.filter((index) => !dropped.has(index));
      if (rest.length === 0) break;
      const answers = await writer.callInBulk(write(rest, hashSlots, dataBytes));
      if (answers.length > 0) for (const index of await read(rest, answers)) dropped.add(index);
    }
    return [...dropped];
  });
  return (await allEnded(left)).flat();
}
