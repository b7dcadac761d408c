/**
 * Keyspace notifications name the keys that a replication stream does not: those that a script writes where the master
 * replicates its text, and those that it hides with `redis.set_repl`. Whatever no command accounts for is such a write.
 */
import type { ServerInfo } from '../../remote/server-info.js';
import type { Words } from './feed.js';
import { eventFlags } from './settings.js';

export const EVENT_PATTERN = '__keyevent@*';

/** One command can send events of several kinds for a key, and at most one of each. */
type Kind = 'value' | 'del' | 'ttl' | 'field-ttl' | 'trim' | 'group';

export interface KeyEvent {
  readonly key: Buffer;
  readonly database: number;
  readonly kind: Kind;
  /** The command by which a script caused it, where MONITOR has told. */
  command?: Words | undefined;
}

const KIND_OF_EVENT = byName<Kind | 'none'>({
  del: 'del',
  'expire persist': 'ttl',
  'hexpire hpersist': 'field-ttl',
  xtrim: 'trim',
  'xgroup-create xgroup-createconsumer xgroup-delconsumer xgroup-destroy xgroup-setid': 'group',
  // A script cannot hide an expiry or an eviction. The others repeat another event, or are no write.
  'expired evicted hexpired new overwritten type_changed keymiss': 'none',
});

const KINDS_OF_COMMAND = byName<readonly Kind[]>({
  'DEL UNLINK': ['del'],
  'EXPIRE PEXPIRE EXPIREAT PEXPIREAT PERSIST': ['ttl'],
  'SET SETEX PSETEX MSETEX': ['value', 'ttl'],
  'HEXPIRE HPEXPIRE HEXPIREAT HPEXPIREAT HPERSIST': ['field-ttl'],
  'HSETEX HGETEX': ['value', 'field-ttl'],
  XADD: ['value', 'trim'],
  XTRIM: ['trim'],
  'XGROUP XCLAIM': ['group'],
  'XACK PFCOUNT': [],
});
const USUAL_KINDS: readonly Kind[] = ['value'];

/** A master that replicates one of these has sent an event, unless notifications were off. */
export const ALWAYS_NOTIFY = new Set('SET INCR INCRBY DECR HSET HMSET HINCRBY LPUSH RPUSH SADD ZADD'.split(' '));

/** Adds the flags that a feed needs to the value of `notify-keyspace-events`. */
export function withFeedFlags(server: ServerInfo, value: string): string {
  const major = parseInt(server.version);
  const present = eventFlags(value);
  const needed = [...'Eg$lshz', ...(major >= 5 ? 't' : ''), ...(major >= 7 ? 'd' : '')];
  return value + needed.filter((flag) => !present.has(flag)).join('');
}

/** Gives a function that takes a message's channel and text. Undefined for a message that tells of no new write. */
export function eventReader(): (channel: Buffer, key: Buffer) => KeyEvent | undefined {
  const channels = new Map<string, Omit<KeyEvent, 'key'> | null>();
  return (channel, key) => {
    const name = channel.toString('latin1');
    let known = channels.get(name);
    if (known === undefined) {
      const [, database, event = ''] = /^__keyevent@(\d+)__:(.*)$/s.exec(name) ?? [];
      const kind = KIND_OF_EVENT.get(event) ?? 'value';
      known = database === undefined || kind === 'none' ? null : { database: Number(database), kind };
      channels.set(name, known);
    }
    return known === null ? undefined : { key, database: known.database, kind: known.kind, command: undefined };
  };
}

/** The events of a stretch of the server's history, from which the commands of the same stretch take theirs. */
export class EventTally {
  /** In the order of the events, with a gap for each that was taken. */
  private readonly left: (KeyEvent | undefined)[];
  /** By kind and key. */
  private readonly places = new Map<string, number[]>();

  /** `isOneCommand` says that they came just before one command, whose own are then the last. */
  constructor(
    events: readonly KeyEvent[],
    private readonly isOneCommand: boolean,
  ) {
    this.left = [...events];
    events.forEach(({ kind, key }, place) => {
      const name = `${kind} ${key.toString('latin1')}`;
      if (this.places.get(name)?.push(place) === undefined) this.places.set(name, [place]);
    });
  }

  /** Takes the events that a command sends for one of its keys, and says whether there was one. */
  take(command: string, key: Buffer): boolean {
    const name = key.toString('latin1');
    let last = -1;
    for (const kind of KINDS_OF_COMMAND.get(command) ?? USUAL_KINDS) {
      last = Math.max(last, this.takeLast(`${kind} ${name}`, -1));
    }
    if (!this.isOneCommand || last < 0 || this.left.length === 1) return last >= 0;
    // A command that removes a key's last member sends two, and a master may replicate it as DEL.
    if (command === 'DEL') this.takeLast(`value ${name}`, -1);
    else this.takeLast(`del ${name}`, last);
    return true;
  }

  rest(): KeyEvent[] {
    return this.left.filter((event) => event !== undefined);
  }

  private takeLast(name: string, after: number): number {
    const places = this.places.get(name);
    const place = places?.at(-1) ?? -1;
    if (place <= after) return -1;
    places?.pop();
    this.left[place] = undefined;
    return place;
  }
}

function byName<T>(table: Record<string, T>): Map<string, T> {
  return new Map(Object.entries(table).flatMap(([names, value]) => names.split(' ').map((name) => [name, value])));
}
