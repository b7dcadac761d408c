/**
 * Keyspace notifications name the keys that a replication stream does not: those that a script writes where the master
 * replicates its text, and those that it hides with `redis.set_repl`. Whatever no command accounts for is such a write.
 */
import { scriptCommandOf } from '../../clients/monitor.js';
import type { RedisConnection } from '../../clients/redis.js';
import { replyReader } from '../../clients/resp.js';
import type { Reply } from '../../clients/resp.js';
import type { ServerInfo } from '../../clients/server-info.js';
import { SILENT_COMMANDS } from './command-stats.js';
import type { Words } from './feed.js';
import { refusal } from './psync.js';
import { eventFlags } from './settings.js';

export const EVENT_PATTERN = '__keyevent@*';

/** One command can send events of several kinds for a key, and at most one of each. */
type Kind = 'value' | 'del' | 'ttl' | 'field-ttl' | 'trim' | 'group';

export interface KeyEvent {
  readonly key: Buffer;
  readonly database: number;
  readonly kind: Kind;
  /** A `del` that the server made itself, by an expiry or an eviction. */
  readonly isExpiry: boolean;
  /** The command by which a script caused it, where MONITOR has told. */
  command?: Words | undefined;
}

/** A command or an event. A replication stream has both in the server's order. */
export type StreamItem = Words | KeyEvent;

const KIND_OF_EVENT = byName<Kind | 'none'>({
  'del expired evicted': 'del',
  'expire persist': 'ttl',
  'hexpire hpersist': 'field-ttl',
  'xtrim ltrim': 'trim',
  'xgroup-create xgroup-createconsumer xgroup-delconsumer xgroup-destroy xgroup-setid': 'group',
  // A script cannot hide a field's expiry. The others repeat another event, or are no write.
  'hexpired new overwritten type_changed keymiss': 'none',
});

const KINDS_OF_COMMAND = byName<readonly Kind[]>({
  'DEL UNLINK': ['del'],
  'EXPIRE PEXPIRE EXPIREAT PEXPIREAT PERSIST': ['ttl'],
  'SET SETEX PSETEX MSETEX': ['value', 'ttl'],
  'HEXPIRE HPEXPIRE HEXPIREAT HPEXPIREAT HPERSIST': ['field-ttl'],
  'HSETEX HGETEX': ['value', 'field-ttl'],
  XADD: ['value', 'trim'],
  'XTRIM LTRIM': ['trim'],
  'XGROUP XCLAIM': ['group'],
  'XACK PFCOUNT': [],
});
const USUAL_KINDS: readonly Kind[] = ['value'];

export const DELETIONS = new Set('DEL UNLINK'.split(' '));

/** A master that replicates one of these has sent an event, unless notifications were off. */
export const ALWAYS_NOTIFY = new Set('SET INCR INCRBY DECR HSET HMSET HINCRBY LPUSH RPUSH SADD ZADD'.split(' '));

/** Adds the flags that a feed needs to the value of `notify-keyspace-events`. */
export function withFeedFlags(server: ServerInfo, value: string): string {
  const major = parseInt(server.version);
  const present = eventFlags(value);
  const needed = [...'Eg$lshz', ...(major >= 4 ? 'xe' : ''), ...(major >= 5 ? 't' : ''), ...(major >= 7 ? 'd' : '')];
  return value + needed.filter((flag) => !present.has(flag)).join('');
}

/**
 * Returns a function that takes a message's channel and text. Undefined for a message that tells of no new write.
 * Redis 3.2 sends an expiry's event after its DEL, so where order matters those are left out.
 */
export function eventReader(withExpiries: boolean): (channel: Buffer, key: Buffer) => KeyEvent | undefined {
  const channels = new Map<string, Omit<KeyEvent, 'key'> | null>();
  let lastChannel: Buffer | undefined;
  let known: Omit<KeyEvent, 'key'> | null = null;
  const lookUp = (name: string): typeof known => {
    if (!channels.has(name)) {
      const [, database, event = ''] = /^__keyevent@(\d+)__:(.*)$/s.exec(name) ?? [];
      const kind = KIND_OF_EVENT.get(event) ?? 'value';
      const isExpiry = kind === 'del' && event !== 'del';
      const isLeftOut = database === undefined || kind === 'none' || (isExpiry && !withExpiries);
      channels.set(name, isLeftOut ? null : { database: Number(database), kind, isExpiry });
    }
    return channels.get(name) ?? null;
  };
  return (channel, key) => {
    if (!sameBytes(lastChannel, channel)) [lastChannel, known] = [channel, lookUp(channel.toString('latin1'))];
    return known === null
      ? undefined
      : { key, database: known.database, kind: known.kind, isExpiry: known.isExpiry, command: undefined };
  };
}

/** The events of one interval. Each command of that interval takes its own, and those left over had no command. */
export class EventTally {
  /** In the order of the events, with a gap for each that was taken. */
  private readonly left: (KeyEvent | undefined)[];
  /** All before this place have been taken. */
  private first = 0;
  /** Indexes in `left` by kind and key, last first. Needed only when events come out of their commands' order. */
  private places: Map<string, number[]> | undefined;
  private keys: Set<string> | undefined;

  /** `isOneCommand` says that the events came just before one command. */
  constructor(
    private readonly events: readonly KeyEvent[],
    private readonly isOneCommand: boolean,
  ) {
    this.left = [...events];
  }

  /** Takes the events that a command sends for one of its keys, and gives the last. */
  take(command: string, key: Buffer): KeyEvent | undefined {
    const isDeletion = DELETIONS.has(command);
    // A command that removes a key's last member sends two, and a master may replicate it as DEL.
    if (this.isOneCommand && isDeletion && this.isAt(this.first, 'value', key)) {
      if (this.isAt(this.first + 1, 'del', key)) this.takeAt(this.first);
    }
    let last = -1;
    for (const kind of KINDS_OF_COMMAND.get(command) ?? USUAL_KINDS) {
      const place = this.find(kind, key);
      if (place !== undefined) last = Math.max(last, this.takeAt(place));
    }
    if (this.isOneCommand && last >= 0 && !isDeletion && this.isAt(last + 1, 'del', key)) this.takeAt(last + 1);
    return last < 0 ? undefined : this.events[last];
  }

  /** Taken events count too. */
  mentions(key: Buffer): boolean {
    this.keys ??= new Set(this.events.map((event) => event.key.toString('latin1')));
    return this.keys.has(key.toString('latin1'));
  }

  rest(): KeyEvent[] {
    return this.first === this.left.length ? [] : this.left.filter((event) => event !== undefined);
  }

  private find(kind: Kind, key: Buffer): number | undefined {
    if (this.first === this.left.length) return undefined;
    if (this.isAt(this.first, kind, key)) return this.first;
    const places = (this.places ??= this.index()).get(`${kind} ${key.toString('latin1')}`) ?? [];
    let place = places.pop();
    while (place !== undefined && this.left[place] === undefined) place = places.pop();
    return place;
  }

  private index(): Map<string, number[]> {
    const places = new Map<string, number[]>();
    for (let place = this.left.length - 1; place >= this.first; place--) {
      const event = this.left[place];
      const name = event && `${event.kind} ${event.key.toString('latin1')}`;
      if (name !== undefined && places.get(name)?.push(place) === undefined) places.set(name, [place]);
    }
    return places;
  }

  private isAt(place: number, kind: Kind, key: Buffer): boolean {
    const event = this.left[place];
    return event?.kind === kind && sameBytes(event.key, key);
  }

  private takeAt(place: number): number {
    this.left[place] = undefined;
    while (this.first < this.left.length && this.left[this.first] === undefined) this.first++;
    return place;
  }
}

/** For short buffers this is several times as fast as `equals`. */
export function sameBytes(one: Buffer | undefined, other: Buffer): boolean {
  if (one?.length !== other.length) return false;
  for (let at = other.length - 1; at >= 0; at--) if (one[at] !== other[at]) return false;
  return true;
}

function byName<T>(table: Record<string, T>): Map<string, T> {
  return new Map(Object.entries(table).flatMap(([names, value]) => names.split(' ').map((name) => [name, value])));
}

export const MARKER_CHANNEL = 'codis-admin:feed';

/** What the side channel had between two markers. */
export interface SideWindow {
  readonly events: KeyEvent[];
  /** What scripts ran that sends no event. Only under MONITOR. */
  readonly silent: { database: number; words: Words }[];
}

export interface SideListener {
  between(items: StreamItem[], side: SideWindow, marker: string): void;
  failed(error: unknown): void;
}

/** Matches the start of a line of MONITOR. */
const SILENT_IN_SCRIPT = new RegExp(`^[\\d.]+ \\[\\d+ lua\\] "(${SILENT_COMMANDS.join('|')})"`, 'i');
const LINE_START_BYTES = 48;

/**
 * A second connection that subscribes to a server's keyspace events. It has no order with the replication stream, but
 * both carry the same markers. So each side is held until both have passed the next one.
 */
export class SideChannel {
  private subscribed: RedisConnection | undefined;
  private items: StreamItem[] | undefined;
  private side: SideWindow | undefined;
  private readonly closedItems: [StreamItem[], string][] = [];
  private readonly closedSides: SideWindow[] = [];
  private readonly readEvent: ReturnType<typeof eventReader>;
  /** MONITOR shows a command before it runs, so the events that follow its line are its own. */
  private lastLine: Buffer | undefined;
  private lastCommand: Words | undefined;

  /** The channel begins at the marker `first`. A monitor also gets each event's command, which slows the server. */
  constructor(
    private readonly first: string,
    private readonly isMonitor: boolean,
    private readonly listener: SideListener,
  ) {
    this.readEvent = eventReader(!isMonitor);
  }

  get isWaiting(): boolean {
    const { items = [], side } = this;
    return items.length > 0 || (side !== undefined && side.events.length + side.silent.length > 0);
  }

  async subscribe(connection: RedisConnection): Promise<void> {
    const { isMonitor } = this;
    // A monitor subscribes too, since the server then limits its buffer as a subscriber's.
    const commands = [...(isMonitor ? ['MONITOR'] : []), `PSUBSCRIBE ${EVENT_PATTERN}`, `SUBSCRIBE ${MARKER_CHANNEL}`];
    await new Promise<void>((resolve, reject) => {
      const read = replyReader((reply) => {
        if (reply instanceof Error) reject(refusal(connection, isMonitor ? 'MONITOR' : 'PSUBSCRIBE', reply.message));
        else if (Array.isArray(reply) && reply.length === 3 && String(reply[0]) === 'subscribe') resolve();
        else this.receive(reply);
      });
      const onBytes = (bytes: Buffer): void => {
        try {
          if (connection.isOpen) read(bytes);
        } catch (error) {
          this.listener.failed(error);
        }
      };
      connection.stream(commands.join('\r\n'), onBytes).catch((error: Error) => {
        reject(error);
        if (this.subscribed !== undefined) this.listener.failed(error);
      });
    });
    this.subscribed = connection;
  }

  /** Hangs up, and passes on what it holds of the replication stream without waiting for the events. */
  end(onItem: (item: StreamItem) => void, onMarker: (marker: string) => void): void {
    const { subscribed } = this;
    this.subscribed = undefined;
    subscribed?.close();
    for (const [items, marker] of this.closedItems.splice(0)) {
      items.forEach(onItem);
      onMarker(marker);
    }
    this.items?.forEach(onItem);
  }

  /** False before the first marker. */
  holdItem(item: StreamItem): boolean {
    return this.items?.push(item) !== undefined;
  }

  /** Takes each marker of the replication stream. False up to the first. */
  holdMarker(marker: string): boolean {
    const { items } = this;
    if (items !== undefined || marker === this.first) this.items = [];
    if (items === undefined) return false;
    this.closedItems.push([items, marker]);
    this.deliver();
    return true;
  }

  private receive(reply: Reply): void {
    if (Buffer.isBuffer(reply)) return this.receiveLine(reply);
    const words = reply as Buffer[];
    if (words.length === 3) return this.receiveMarker(String(words[2]));
    const event = this.side && this.readEvent(words[2] as Buffer, words[3] as Buffer);
    if (event === undefined) return;
    if (this.lastLine !== undefined) this.lastCommand = scriptCommandOf(this.lastLine)?.words;
    this.lastLine = undefined;
    event.command = this.lastCommand;
    this.side?.events.push(event);
  }

  private receiveLine(line: Buffer): void {
    this.lastLine = line;
    const silent = SILENT_IN_SCRIPT.test(line.toString('latin1', 0, LINE_START_BYTES)) && scriptCommandOf(line);
    if (silent) this.side?.silent.push(silent);
  }

  private receiveMarker(marker: string): void {
    const { side } = this;
    if (side !== undefined || marker === this.first) this.side = { events: [], silent: [] };
    if (side === undefined) return;
    this.closedSides.push(side);
    this.deliver();
  }

  private deliver(): void {
    while (this.closedItems.length > 0 && this.closedSides.length > 0) {
      const [items, marker] = this.closedItems.shift() as [StreamItem[], string];
      this.listener.between(items, this.closedSides.shift() as SideWindow, marker);
    }
  }
}
