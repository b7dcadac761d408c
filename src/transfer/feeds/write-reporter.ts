/** Reports each write once: by its command where the replication stream has it, and else by its keyspace event. */
import { keyPositions } from '../../clients/command-table.js';
import type { CommandTable } from '../../clients/command-table.js';
import { OWN_SCRIPT, OWN_SCRIPT_CHANNEL } from '../../clients/lua.js';
import { failed } from '../../model/errors.js';
import type { CodisError } from '../../model/errors.js';
import { isOwnKey, quoteKey } from '../../model/keys.js';
import { slotOfKey } from '../../model/slots.js';
import type { KeyWrite } from '../interfaces.js';
import { FLUSHES, SilentCommands } from './command-stats.js';
import { everyNth } from './feed.js';
import type { FeedListener, Words } from './feed.js';
import { ALWAYS_NOTIFY, DELETIONS, EventTally, sameBytes } from './notifications.js';
import type { KeyEvent, StreamItem } from './notifications.js';
import { NOTIFICATIONS } from './settings.js';

/**
 * How events are placed among the commands.
 * - `inline`: they come in the stream itself, each before its command.
 * - `beside`: they come on another connection, so only those between two markers belong together.
 * - `none`: there are none, and a script's declared keys count as written.
 */
export type EventOrder = 'inline' | 'beside' | 'none';

const CHANGES_NO_KEY = new Set('PING REPLCONF SPUBLISH SCRIPT FUNCTION'.split(' '));
const FLUSH_NAMES = new Set(FLUSHES.map((name) => name.toUpperCase()));
/** What a master replicates when a key or a field of a hash expires. */
const EXPIRIES = new Set('DEL UNLINK HDEL'.split(' '));
const SCRIPTS = new Set('EVAL EVALSHA FCALL'.split(' '));
const LONGEST_NAME_SHOWN = 64;

export class WriteReporter {
  /** A master sends SELECT only when the database changes. A feed begins at its own marker, which is in database 0. */
  private database = 0;
  private isInTransaction = false;
  /** The transaction that is open, or comes next, is that of one of this tool's scripts. */
  private isOwnScript = false;
  /** Inline events whose command has yet to come. */
  private waiting: KeyEvent[] = [];
  private readonly crossSlot: CrossSlotWrites | undefined;
  readonly silent: SilentCommands;

  constructor(
    private readonly address: string,
    private readonly table: CommandTable,
    private readonly events: EventOrder,
    private readonly listener: FeedListener,
    /** Gets each write that the stream had no command for, once it has been reported. */
    private readonly onScriptWrite: (event: KeyEvent) => void,
  ) {
    this.silent = new SilentCommands(address);
    this.crossSlot = listener.crossedSlots && new CrossSlotWrites(listener.crossedSlots);
  }

  /** Something waits for the next marker. */
  get isWaiting(): boolean {
    return this.waiting.length > 0 || this.crossSlot?.isUndecided === true;
  }

  /** Takes each item of a stream whose events are `inline` or `none`. */
  add(item: StreamItem): void {
    if ('kind' in item) return void this.waiting.push(item);
    const name = nameOf(item);
    if (this.waiting.length === 0 || this.leavesEventsWaiting(name, item)) return this.report([], [item], name);
    this.report(this.waiting.splice(0), [item], name);
  }

  /** Takes the commands between two markers, and the events between the same two. */
  addBetweenMarkers(events: readonly KeyEvent[], commands: readonly Words[]): void {
    this.report(events, commands);
  }

  /** No script is running at a marker, so the events before it have no command to wait for. */
  passMarker(): void {
    if (this.waiting.length > 0) this.report(this.waiting.splice(0), []);
    this.crossSlot?.decide();
  }

  /** For a command that only MONITOR has seen. */
  addScriptCommand(words: Words, database: number): void {
    for (const write of writesOf(this.table, nameOf(words), words, database)) this.listener.written(write);
  }

  /** SELECT comes between a command and its events, and an expiry can come in the middle of a script. */
  private leavesEventsWaiting(name: string, [, key, otherKey]: Words): boolean {
    if (!DELETIONS.has(name) || key === undefined || otherKey !== undefined) return name === 'SELECT';
    return this.waiting.findLast((event) => sameBytes(event.key, key)) === undefined;
  }

  private report(events: readonly KeyEvent[], commands: readonly Words[], knownName?: string): void {
    const tally = events.length > 0 ? new EventTally(events, this.events === 'inline') : undefined;
    const writes: KeyWrite[] = [];
    let [script, unknown]: (Words | undefined)[] = [];
    for (const words of commands) {
      const name = knownName ?? nameOf(words);
      if (SCRIPTS.has(name)) script = this.readScript(words, writes);
      else if (!this.readControl(name, words) && !this.readWrite(name, words, tally, writes)) unknown = words;
    }
    const rest = tally?.rest() ?? [];
    // A command that was renamed is known by its events.
    if (unknown !== undefined && rest.length === 0) throw unknownCommand(this.address, unknown);
    if (rest.length > 0 && unknown === undefined) this.attribute(rest, script);
    this.reportEvents(rest);
    for (const write of writes) this.listener.written(write);
  }

  /** Returns the script, unless it is this tool's own. */
  private readScript(words: Words, writes: KeyWrite[]): Words | undefined {
    if (words[1]?.toString('latin1', 0, OWN_SCRIPT.length) === OWN_SCRIPT) return undefined;
    this.silent.hasSeenScripts = true;
    this.listener.sawScript?.(nameOf(words), words);
    if (this.events === 'none') for (const key of declaredKeys(words)) writes.push({ key, database: undefined });
    return words;
  }

  /** False for a command that writes keys. */
  private readControl(name: string, words: Words): boolean {
    if (name === 'SELECT') this.database = Number(words[1]);
    else if (name === 'PUBLISH') this.isOwnScript ||= String(words[1]) === OWN_SCRIPT_CHANNEL;
    else if (name === 'SCRIPT') this.listener.sawScript?.(name, words);
    else if (name === 'MULTI') {
      this.isInTransaction = true;
      this.crossSlot?.begin();
    } else if (name === 'EXEC') {
      this.isInTransaction = this.isOwnScript = false;
      this.crossSlot?.commit();
    } else if (FLUSH_NAMES.has(name)) this.listener.flushed();
    else return CHANGES_NO_KEY.has(name);
    return true;
  }

  /** False if its keys cannot be told. */
  private readWrite(name: string, words: Words, tally: EventTally | undefined, writes: KeyWrite[]): boolean {
    // A script that wrote nothing has no transaction.
    this.isOwnScript &&= this.isInTransaction || DELETIONS.has(name);
    // Redis 3.2 counts a client's transaction as EXEC.
    if (this.isOwnScript || !this.isInTransaction) this.silent.replicated(name);
    const found = writesOf(this.table, name, words, this.database);
    for (const write of found) {
      writes.push(write);
      const event = tally?.take(name, write.key);
      // An earlier command may have taken its event: SPOP sends one, and is replicated as many.
      if (!event && this.events !== 'none' && ALWAYS_NOTIFY.has(name) && !tally?.mentions(write.key)) {
        throw notificationsOff(this.address);
      }
      const isExpiry = event?.isExpiry ?? EXPIRIES.has(name);
      if (!isExpiry && !this.isOwnScript) this.crossSlot?.written(name, words, write);
    }
    return found.length > 0;
  }

  private attribute(events: readonly KeyEvent[], script: Words | undefined): void {
    if (this.events !== 'inline') return;
    if (script !== undefined)
      return this.crossSlot?.script(
        script,
        events.map(({ key }) => key),
      );
    // A command that stores an empty result sends only a `del`.
    if (!events.some(({ kind, key }) => kind !== 'del' && !isOwnKey(key))) return;
    this.silent.hasSeenScripts = true;
    this.crossSlot?.foundHiddenWrite();
  }

  private reportEvents(events: readonly KeyEvent[]): void {
    let reported: Words | undefined;
    for (const event of events) {
      const { key, database, kind, command } = event;
      const changedOnly = kind === 'ttl' || kind === 'trim' || kind === 'group' ? kind : undefined;
      if (command === undefined) this.listener.written({ key, database, isRemoval: kind === 'del', changedOnly });
      else if (command !== reported) this.addScriptCommand((reported = command), database);
      if (kind !== 'del') this.onScriptWrite(event);
    }
  }
}

function nameOf(words: Words): string {
  return words[0]?.toString('latin1').toUpperCase() ?? '';
}

export function notificationsOff(address: string): CodisError {
  return failed('feed-broken', `cannot follow the writes of server ${address}: its ${NOTIFICATIONS} was changed`, {
    hint: 'leave that setting alone while keys are copied',
  });
}

function unknownCommand(address: string, [name = Buffer.alloc(0)]: Words): CodisError {
  const shown = quoteKey(name.subarray(0, LONGEST_NAME_SHOWN));
  return failed('unknown-write', `server ${address} ran ${shown}, and which keys that changes cannot be told`, {
    hint: 'stop the clients that send this renamed or module command, then try again',
  });
}

/** Returns the keys that a command changes. They are in the selected database, unless they say otherwise. */
type Rule = (words: Words) => (Omit<KeyWrite, 'database'> & { readonly database?: undefined })[];

/** For commands that only read some of their keys, or whose keys COMMAND gets wrong. */
const RULES = new Map<string, Rule>(
  Object.entries<Rule>({
    'SUNIONSTORE SINTERSTORE SDIFFSTORE ZUNIONSTORE ZINTERSTORE ZDIFFSTORE ZRANGESTORE GEOSEARCHSTORE PFMERGE': (
      words,
    ) => whole(words.slice(1, 2)),
    'SORT GEORADIUS GEORADIUSBYMEMBER': (words) =>
      whole(words.filter((_, index) => /^STORE(DIST)?$/i.test(String(words[index - 1])))),
    MOVE: (words) => words.slice(1, 2).map((key) => ({ key, database: undefined })),
    COPY: (words) => words.slice(2, 3).map((key) => ({ key, database: undefined })),
    // A master sends these for a key that expires, even if they have been renamed.
    'DEL UNLINK': (words) => words.slice(1).map((key) => ({ key, isRemoval: true })),
    SLOTSRESTORE: (words) => whole(everyNth(3, words, 1)),
    'SLOTSRESTORE-ASYNC PFDEBUG BITOP': (words) => whole(words.slice(2, 3)),
  }).flatMap(([names, rule]) => names.split(' ').map((name) => [name, rule] as const)),
);

/**
 * What a command of a replication stream changes. A master rewrites many before it sends them, as SPOP to SREM. `name`
 * is the command's, in capitals. Returns none for a command whose keys cannot be told.
 */
export function writesOf(table: CommandTable, name: string, words: Words, database: number | undefined): KeyWrite[] {
  const writes = RULES.get(name)?.(words) ?? keyPositions(table, words).map((at) => ({ key: words[at] as Buffer }));
  return writes.map((write) => ({ database, command: words, ...write }));
}

function whole(keys: Words): ReturnType<Rule> {
  return keys.map((key) => ({ key }));
}

/** Where a proxy finds the key to route by, in the commands that can write another. It splits MSET and DEL itself. */
const ROUTED_BY = new Map([
  ...'RPOPLPUSH LMOVE SMOVE COPY SORT GEORADIUS GEORADIUSBYMEMBER'.split(' ').map((name) => [name, 1] as const),
  ...'ZINTERSTORE ZUNIONSTORE'.split(' ').map((name) => [name, 3] as const),
]);
const SCRIPT_ROUTED_BY = 3;
const NO_KEY = Buffer.alloc(0);
const MAX_UNDECIDED = 1000;

/** Detects writes outside the slot by which a proxy routed a command or script. Such a key lives on the wrong group. */
export class CrossSlotWrites {
  /** The keys of the open transaction. A proxy passes on no MULTI, so these are the effects of a script. */
  private transaction: Buffer[] | undefined;
  /** Undeclared keys that were written just before a script ended. */
  private undecided: Buffer[][] = [];
  private hasHiddenWrites = false;

  constructor(private readonly report: (keys: Buffer[]) => void) {}

  begin(): void {
    this.transaction = [];
  }

  commit(): void {
    const keys = this.transaction ?? [];
    this.transaction = undefined;
    // The stream does not show which key a proxy routed the transaction by, but that key cannot be in two slots.
    if (keys[0] !== undefined) this.check(keys[0], keys, this.report);
  }

  /** Takes each write that a client's command made, which excludes expiries. */
  written(name: string, words: Words, { key }: KeyWrite): void {
    if (this.transaction !== undefined) return void this.transaction.push(key);
    const routedBy = words[ROUTED_BY.get(name) ?? -1];
    if (routedBy !== undefined && routedBy !== key) this.check(routedBy, [key], this.report);
  }

  /** For a script whose text was replicated, with the keys that were written since the command before it. */
  script(words: Words, written: readonly Buffer[]): void {
    const declared = declaredKeys(words);
    this.check(words[SCRIPT_ROUTED_BY] ?? NO_KEY, written, (keys) => {
      if (keys.slice(1).some((key) => declared.some((each) => each.equals(key)))) this.report(keys);
      else if (this.undecided.length < MAX_UNDECIDED) this.undecided.push(keys);
    });
  }

  /** Some script hides its writes from replicas, and so those before another script need not be that one's. */
  foundHiddenWrite(): void {
    this.hasHiddenWrites = true;
  }

  /** Call it at each barrier. */
  decide(): void {
    for (const keys of this.undecided.splice(0)) if (!this.hasHiddenWrites) this.report(keys);
  }

  get isUndecided(): boolean {
    return this.undecided.length > 0;
  }

  private check(routedBy: Buffer, written: readonly Buffer[], found: (keys: Buffer[]) => void): void {
    const slot = slotOfKey(routedBy);
    const others = written.filter((key) => slotOfKey(key) !== slot && !isOwnKey(key));
    if (others.length === 0 || isOwnKey(routedBy)) return;
    const names = new Set([routedBy, ...others].map((key) => key.toString('latin1')));
    found([...names].map((name) => Buffer.from(name, 'latin1')));
  }
}

function declaredKeys(script: Words): Words {
  return script.slice(3, 3 + Number(script[2]));
}
