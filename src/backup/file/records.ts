/** Groups the commands of a backup into records, and checks that the file has nothing but what a backup can have. */
import { createHash } from 'node:crypto';
import * as v from 'valibot';
import { usage } from '../../model/errors.js';
import { describeKey, isOwnKey } from '../../model/keys.js';
import {
  CLEAR,
  COMMAND_RULES,
  FORMAT,
  HeaderSchema,
  keyIndexOf,
  MAX_NAME_BYTES,
  MAX_WORD_BYTES,
  MAX_WORDS,
  NoteSchema,
  VERSION,
} from './format.js';
import type { Checkpoint, CommandRule, FileCommand, Header, Section } from './format.js';
import { CommandParser, Damage } from './parser.js';

/** A whole key or its deletion; or, of a big key, the beginning, one part or the end. */
export interface FileRecord {
  readonly kind: 'first' | 'change' | 'begin' | 'part' | 'end';
  /** Counted from 1. */
  readonly number: number;
  readonly database: number;
  readonly key: Buffer;
  /** Undefined while no command has built anything. */
  type: string | undefined;
  /** Without the first DEL and the TTL. Empty unless the values were asked for. */
  readonly commands: FileCommand[];
  bytes: number;
  words: number;
  hasExpiringFields: boolean;
  /** In milliseconds since 1970. It is text, since a double would lose digits. */
  expireAt: string | undefined;
  /** At the end of a big key. */
  readonly length?: number | null;
}

const NAMES = [...COMMAND_RULES.keys(), 'ECHO', 'SELECT', 'FUNCTION'].map((name) => ({
  name,
  bytes: Buffer.from(name),
}));
const GROUP_SUBCOMMANDS = /^(CREATE|DESTROY|SETID|CREATECONSUMER)$/;
/** A checkpoint is shorter, and is not part of its own checksum. */
const UNHASHED_BYTES = 1024;
/** A bigger key comes in parts, unless it is one dump. */
const MAX_WHOLE_BYTES = 64 * 1024 * 1024;

/** Less than the shortest that a server takes. It bounds their number. */
const LEAST_LIBRARY_BYTES = 32;

export class RecordReader {
  header: Header | undefined;
  /** The last one that has been found right, and the last record before it. */
  checkpoint: (Checkpoint & { readonly records: number }) | undefined;
  /** The code of each function library. */
  readonly libraries: Buffer[] = [];
  private libraryBytes = 0;
  private isAtCheckpoint = false;
  private readonly parser: CommandParser;
  private readonly hash = createHash('sha256');
  private readonly unhashed: Buffer[] = [];
  private hashedBytes = 0;
  private readBytes = 0;
  private commands = 0;
  private count = 0;
  private section: Section | undefined;
  private database = 0;
  private lastName = NAMES[0] as (typeof NAMES)[number];
  /** From a note, for the next command. */
  private length: number | null | undefined;
  private open: FileRecord | undefined;
  private done: FileRecord[] = [];

  constructor(private readonly keepsValues: boolean) {
    this.parser = new CommandParser(keepsValues, (words, bytes) => this.onCommand(words, bytes));
  }

  /** Whether nothing has been read since the last checkpoint. */
  get isSealed(): boolean {
    return this.isAtCheckpoint && this.parser.isBetweenCommands;
  }

  read(chunk: Buffer): void {
    this.unhashed.push(chunk);
    this.readBytes += chunk.length;
    this.parser.read(chunk);
    this.hashUpTo(this.readBytes - UNHASHED_BYTES);
  }

  /** The records that have become complete since the last call. */
  take(): FileRecord[] {
    const { done } = this;
    this.done = [];
    return done;
  }

  private onCommand(words: Buffer[], bytes: number): void {
    if (this.checkpoint?.isEnd) throw new Damage('it goes on after its end');
    this.isAtCheckpoint = false;
    if (this.header === undefined) this.header = parseHeader(words);
    else {
      const name = this.nameOf(words[0] as Buffer);
      if (name === 'ECHO' || name === 'SELECT') this.onControl(name, words);
      else if (name === 'FUNCTION') this.onLibrary(words);
      else this.onKeyCommand(name, words, bytes);
    }
    this.commands++;
  }

  private nameOf(word: Buffer): string {
    const { bytes } = this.lastName;
    let isSame = word.length === bytes.length;
    for (let at = 0; isSame && at < word.length; at++) isSame = word[at] === bytes[at];
    const found = isSame
      ? this.lastName
      : NAMES.find((each) => each.bytes.length === word.length && each.bytes.equals(word));
    if (found === undefined) throw new Damage(`it has the command ${describeKey(word)}, which no backup has`);
    return (this.lastName = found).name;
  }

  private onControl(name: string, [, argument, ...rest]: Buffer[]): void {
    if (argument === undefined || rest.length > 0 || this.length !== undefined) throw misplaced(name);
    this.close();
    if (name === 'SELECT') return void (this.database = Number(wholeNumber(name, argument, 2 ** 31)));
    const { success, output: note } = v.safeParse(NoteSchema, parseJson(argument));
    if (!success) throw misplaced(name);
    if ('section' in note) this.section = note.section;
    else if ('length' in note) this.length = note.length;
    else {
      this.hashUpTo(this.parser.commandStart);
      if (note.commands !== this.commands || note.sha256 !== this.hash.copy().digest('hex')) {
        throw new Damage('its checksum is wrong');
      }
      [this.checkpoint, this.isAtCheckpoint] = [{ ...note, records: this.count }, true];
    }
  }

  private onLibrary([, action, code, ...rest]: Buffer[]): void {
    const isInPlace = this.header?.kind === 'backup' && this.length === undefined;
    if (
      !isInPlace ||
      String(action) !== 'LOAD' ||
      code === undefined ||
      code.length < LEAST_LIBRARY_BYTES ||
      rest.length > 0
    )
      throw misplaced('FUNCTION');
    this.libraryBytes += code.length;
    if (this.libraryBytes > MAX_NAME_BYTES) {
      throw new Damage('it has more functions than any backup has');
    }
    this.close();
    this.libraries.push(Buffer.from(code));
  }

  private onKeyCommand(name: string, words: Buffer[], bytes: number): void {
    const { type, leastWords, mostWords, isEdit } = COMMAND_RULES.get(name) as CommandRule;
    if (words.length < leastWords || words.length > mostWords || this.section === undefined) throw misplaced(name);
    if (name === 'XGROUP' && !GROUP_SUBCOMMANDS.test(String(words[1]))) throw misplaced(name);
    if (name === 'SETRANGE') wholeNumber(name, words[2], MAX_WORD_BYTES);
    const key = words[keyIndexOf(name)] as Buffer;
    const isExpiry = name === 'PEXPIREAT' || name === 'PERSIST';
    if (this.section === 'parts') {
      if (name === 'SET' || isExpiry !== (this.length !== undefined)) throw misplaced(name);
      this.begin(name === CLEAR ? 'begin' : isExpiry ? 'end' : 'part', key);
    } else if (isEdit || this.length !== undefined) throw misplaced(name);
    else if (name === 'SET' || name === CLEAR) this.begin(this.section === 'keys' ? 'first' : 'change', key);
    else if (this.open === undefined || !this.open.key.equals(key)) throw misplaced(name);

    const record = this.open as FileRecord;
    if (name === 'PEXPIREAT') record.expireAt = wholeNumber(name, words[2], 2 ** 63);
    if (type === undefined) return;
    if (type !== (record.type ??= type)) throw misplaced(name);
    record.bytes += bytes;
    record.words += words.length;
    const isOneCommand = record.words === words.length;
    if (!isOneCommand && (record.bytes > MAX_WHOLE_BYTES || record.words > 2 * MAX_WORDS)) {
      throw new Damage('it has a key in one piece that is larger than any backup has');
    }
    if (name === 'HPEXPIREAT') record.hasExpiringFields = true;
    if (this.keepsValues) record.commands.push({ name, words });
  }

  private begin(kind: FileRecord['kind'], key: Buffer): void {
    if (isOwnKey(key) || key.length > MAX_NAME_BYTES)
      throw new Damage(`it has the key ${describeKey(key)}, which no backup has`);
    this.close();
    const { database, length } = this;
    this.length = undefined;
    this.open = {
      kind,
      number: ++this.count,
      database,
      key,
      type: undefined,
      commands: [],
      bytes: 0,
      words: 0,
      hasExpiringFields: false,
      expireAt: undefined,
      length,
    };
  }

  private close(): void {
    if (this.open !== undefined) this.done.push(this.open);
    this.open = undefined;
  }

  private hashUpTo(end: number): void {
    while (this.hashedBytes < end) {
      const chunk = this.unhashed.shift() as Buffer;
      const taken = Math.min(chunk.length, end - this.hashedBytes);
      this.hash.update(chunk.subarray(0, taken));
      if (taken < chunk.length) this.unhashed.unshift(chunk.subarray(taken));
      this.hashedBytes += taken;
    }
  }
}

function parseHeader([name, text]: Buffer[]): Header {
  const json = String(name) === 'ECHO' && text !== undefined ? parseJson(text) : undefined;
  if (!v.is(v.object({ format: v.literal(FORMAT), version: v.number() }), json)) throw new Damage('it has no header');
  if (json.version > VERSION) {
    throw usage(
      'bad-backup',
      `the backup has format version ${json.version}, and this release reads up to ${VERSION}`,
      {
        hint: 'use a newer codis-admin',
      },
    );
  }
  const { success, output } = v.safeParse(HeaderSchema, json);
  if (!success) throw new Damage('its header is wrong');
  return output;
}

function parseJson(text: Buffer): unknown {
  try {
    return JSON.parse(text.toString());
  } catch {
    return undefined;
  }
}

function wholeNumber(command: string, word: Buffer | undefined, most: number): string {
  const text = word?.toString('latin1', 0, 21) ?? '';
  if (!/^\d{1,20}$/.test(text) || Number(text) > most) throw misplaced(command);
  return text;
}

function misplaced(name: string): Damage {
  return new Damage(`it has a ${name} command unlike those of any backup`);
}
