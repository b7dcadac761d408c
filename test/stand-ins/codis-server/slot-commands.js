/** The slot commands. Each takes the client and its arguments, and gives the reply or throws a `Failure`. */
import { crc32 } from 'node:zlib';
import { SLOT_COUNT, slotOf } from '../keys.js';
import { Failure } from '../resp.js';
import { asyncCommands } from './async-transfer.js';

function parseSlot(text) {
  if (!/^-?\d+$/.test(text)) throw new Failure('ERR value is not an integer or out of range');
  if (text < 0 || text >= SLOT_COUNT) throw new Failure(`ERR invalid slot number = ${text}`);
  return Number(text);
}

function wrongArguments(name) {
  return new Failure(`ERR wrong number of arguments for '${name}' command`);
}

export function slotCommands(keyspace) {
  /** MIGRATE blocks the Redis behind, as the real commands block the server. */
  async function moveNow(db, [host, port, timeout], keys) {
    if (keys.length === 0) return 0;
    const options = ['REPLACE', ...(await keyspace.login())];
    try {
      const reply = await keyspace.call(db, [
        'MIGRATE',
        host,
        port,
        '',
        db,
        Number(timeout) || 100,
        ...options,
        'KEYS',
        ...keys,
      ]);
      return reply.text === 'NOKEY' ? 0 : keys.length;
    } catch (error) {
      if (!error.text?.startsWith('ERR Target')) throw error;
      const step = /password/.test(error.text) ? 'auth' : /NOAUTH|DB index/.test(error.text) ? 'select' : 'migration';
      throw new Failure(`ERR error on slotsrestore, ${step} failed`);
    }
  }

  const moveKey =
    (name, withTag) =>
    async ({ db }, ...args) => {
      if (args.length !== 4) throw wrongArguments(name);
      return moveNow(db, args, withTag ? (await keyspace.index(db)).withSameTag(args[3]) : [args[3]]);
    };

  async function moveFromSlot({ db }, ...args) {
    if (args.length !== 4) throw wrongArguments('slotsmgrttagslot');
    const slot = parseSlot(args[3]);
    const index = await keyspace.index(db);
    const [key] = index.slots[slot];
    if (key === undefined) return [0, 0];
    return [await moveNow(db, args, index.withSameTag(key)), index.slots[slot].size];
  }

  async function countKeys({ db }, first = '0', count = SLOT_COUNT) {
    const start = parseSlot(first);
    const counts = (await keyspace.index(db)).slots.map((keys, slot) => [slot, keys.size]);
    return counts.slice(start, start + Number(count)).filter(([, size]) => size > 0);
  }

  /** As in Redis, the cursor is a bucket of a hash table, and buckets come in the order of their reversed bits. */
  async function scan({ db }, slot, cursor, option, count = 10) {
    if (cursor === undefined) throw wrongArguments('slotsscan');
    if ((option ?? 'COUNT').toUpperCase() !== 'COUNT' || !(count >= 1)) throw new Failure('ERR syntax error');
    const keys = [...(await keyspace.index(db)).slots[parseSlot(slot)]];
    const width = 2 ** (32 - Math.ceil(Math.log2(Math.max(4, keys.length))));
    const bucketAt = (place) => place - (place % width);
    const reversed = (bits) => Number.parseInt([...bits.toString(2).padStart(32, '0')].reverse().join(''), 2);
    const first = bucketAt(reversed(Number(cursor)));
    const rest = keys.map((key) => [bucketAt(crc32(key)), key]).filter(([place]) => place >= first);
    const last = rest.sort(([a], [b]) => a - b)[count - 1]?.[0] ?? Infinity;
    const page = rest.filter(([place]) => place <= last).map(([, key]) => key);
    return [String(page.length < rest.length ? reversed(last + width) : 0), page];
  }

  return new Map(
    Object.entries({
      SLOTSHASHKEY: (_, ...keys) => keys.map(slotOf),
      SLOTSINFO: countKeys,
      SLOTSSCAN: scan,
      SLOTSMGRTONE: moveKey('slotsmgrtone', false),
      SLOTSMGRTTAGONE: moveKey('slotsmgrttagone', true),
      SLOTSMGRTTAGSLOT: moveFromSlot,
      ...asyncCommands(keyspace),
    }),
  );
}
