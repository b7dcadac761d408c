/** Knows the keys of each slot, by following the keyspace events of the Redis behind. */
import { SLOT_COUNT, slotOf, tagOf } from '../keys.js';
import { mutex } from '../mutex.js';
import { Connection, Failure } from '../resp.js';

/** A user of our own gets in whatever the password is. */
export const OWN_USER = 'stand-in';

export const KEYSPACE_OPTIONS = [
  ...['--notify-keyspace-events', 'EA'],
  ...['--client-output-buffer-limit', 'pubsub', '0', '0', '0'],
  ...['--user', OWN_USER, 'on', 'nopass', '+@all', '~*', '&*'],
];

const REMOVALS = new Set(['del', 'expired', 'evicted', 'rename_from', 'move_from']);

class Index {
  slots = Array.from({ length: SLOT_COUNT }, () => new Set());
  size = 0;

  record(key, exists) {
    const keys = this.slots[slotOf(key)];
    this.size -= keys.size;
    if (exists) keys.add(key);
    else keys.delete(key);
    this.size += keys.size;
  }

  /** The keys that move together with this one. */
  withSameTag(key) {
    const tag = tagOf(key);
    const keys = this.slots[slotOf(key)];
    if (tag === undefined) return keys.has(key) ? [key] : [];
    return [...keys].filter((other) => other.includes(`{${tag}}`) && tagOf(other) === tag);
  }
}

export class Keyspace {
  /** Slot commands take turns, as they do on the real server's one thread. */
  exclusive = mutex();
  #indexes = new Map();
  #address;
  #connection;

  constructor(address) {
    this.#address = address;
  }

  /** Protocol 3 carries events and replies in order, so a reply proves that all earlier events have arrived. */
  #connect() {
    this.forget();
    const connection = new Connection(this.#address, { onPush: (message) => this.#onEvent(message) });
    connection.call(['HELLO', 3, 'AUTH', OWN_USER, 'any']).catch(() => {});
    // This is answered by a message, not a reply.
    connection.socket.write('PSUBSCRIBE __keyevent@*\r\n');
    return connection;
  }

  #onEvent([kind, , channel, key]) {
    if (kind !== 'pmessage') return;
    const [, db, event] = /@(\d+)__:(.*)/.exec(channel);
    this.#indexes.get(Number(db))?.record(key, !REMOVALS.has(event));
  }

  /** For changes that send no events. */
  forget() {
    this.#indexes.clear();
  }

  /** Runs a command in a database, and throws a `Failure`. */
  async call(db, command, convert = (reply) => reply) {
    if (this.#connection?.closed ?? true) this.#connection = this.#connect();
    const [, reply] = await Promise.all([
      this.#connection.call(['SELECT', db]),
      this.#connection.call(command, (value) => (value instanceof Failure ? value : convert(value))),
    ]);
    if (reply instanceof Failure) throw reply;
    return reply;
  }

  /** The index of a database, up to date. A flush sends no events, but shows in the count. */
  async index(db) {
    const known = await this.call(
      db,
      ['DBSIZE'],
      (size) => this.#indexes.get(db)?.size === size && this.#indexes.get(db),
    );
    return (
      known ||
      // KEYS would hide a key that is past its time, and yet not count it as expired.
      this.call(db, ['SCAN', 0, 'COUNT', 1e9], ([, keys]) => {
        const index = new Index();
        for (const key of keys) index.record(key, true);
        this.#indexes.set(db, index);
        return index;
      })
    );
  }

  /** The arguments with which this server logs in to another: its own password. */
  async login() {
    const [, password] = await this.call(0, ['CONFIG', 'GET', 'requirepass']);
    return password === '' ? [] : ['AUTH', password];
  }
}
