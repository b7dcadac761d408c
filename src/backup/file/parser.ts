/** Splits the bytes of a backup into commands. Unlike a parser of replies, it trusts no length that it reads. */
import { MAX_NAME_BYTES, MAX_WORD_BYTES, MAX_WORDS } from './format.js';

/** What is wrong with a file's content. */
export class Damage extends Error {}

/** The longest line that gives a length. */
const MAX_LINE_BYTES = 16;
/** Enough to check a command: its name, its key, and an offset or a time. */
const LEADING_WORDS = 3;
const [STAR, DOLLAR, CR, LF, ZERO] = [42, 36, 13, 10, 48];
const SET = Buffer.from('SET');
const NOTHING: Buffer = Buffer.alloc(0);

export class CommandParser {
  /** Where the command that is being read begins, and where the last one ended. */
  commandStart = 0;
  /** Where `rest` begins. */
  private offset = 0;
  private rest = NOTHING;
  private words: Buffer[] = [];
  private wordsLeft = 0;
  private commandBytes = 0;
  /** A word that goes on in the next chunk. `left` counts its line end too. */
  private long: { readonly length: number; readonly pieces: Buffer[] | undefined; left: number } | undefined;

  constructor(
    /** Without them, a large value or any word after the first few is given as empty, and takes no memory. */
    private readonly keepsValues: boolean,
    private readonly onCommand: (words: Buffer[], bytes: number) => void,
  ) {}

  get isBetweenCommands(): boolean {
    return this.wordsLeft === 0 && this.rest.length === 0;
  }

  read(chunk: Buffer): void {
    const bytes = this.rest.length === 0 ? chunk : Buffer.concat([this.rest, chunk]);
    let at = this.long === undefined ? 0 : this.continueWord(bytes);
    while (at < bytes.length && this.long === undefined) {
      const isCount = this.wordsLeft === 0;
      if (bytes[at] !== (isCount ? STAR : DOLLAR)) throw new Damage('it has something that is not a command');
      let end = at + 1;
      let length = 0;
      for (let digit; (digit = (bytes[end] ?? 0) - ZERO) >= 0 && digit <= 9; end++) length = 10 * length + digit;
      if (length > (isCount ? MAX_WORDS : MAX_WORD_BYTES) || end - at > MAX_LINE_BYTES) throw tooLarge();
      if (end + 2 > bytes.length) break;
      if (end === at + 1 || bytes[end] !== CR || bytes[end + 1] !== LF || (isCount && length === 0)) throw badLength();
      at = end + 2;
      if (isCount) {
        this.words = [];
        this.wordsLeft = length;
        this.commandBytes = 0;
        continue;
      }
      if ((this.commandBytes += length) > MAX_WORD_BYTES + 2 * MAX_NAME_BYTES) throw tooLarge();
      const isKept = this.keepsValues || (this.words.length < LEADING_WORDS && length <= MAX_NAME_BYTES);
      if (at + length + 2 > bytes.length) {
        this.long = { length, pieces: isKept ? [] : undefined, left: length + 2 };
        at += this.continueWord(bytes.subarray(at));
      } else {
        if (bytes[at + length] !== CR || bytes[at + length + 1] !== LF) throw badLength();
        this.addWord(isKept ? this.wordAt(bytes, at, length) : NOTHING, (at += length + 2), length);
      }
    }
    this.offset += at;
    this.rest = bytes.subarray(at);
  }

  /** Making a view costs more than parsing a word, so the usual command takes as few as it can. */
  private wordAt(bytes: Buffer, at: number, length: number): Buffer {
    const { words } = this;
    const isSet = length === SET.length && bytes[at] === SET[0] && bytes[at + 1] === SET[1] && bytes[at + 2] === SET[2];
    if (words.length === 0 && isSet) return SET;
    return !this.keepsValues && words.length === 2 && words[0] === SET ? NOTHING : bytes.subarray(at, at + length);
  }

  /** Returns how many of the bytes belong to the word. */
  private continueWord(bytes: Buffer): number {
    const long = this.long as NonNullable<typeof this.long>;
    const taken = Math.min(long.left, bytes.length);
    for (let at = Math.max(0, long.left - 2); at < taken; at++) {
      if (bytes[at] !== (long.left - at === 2 ? CR : LF)) throw badLength();
    }
    long.pieces?.push(bytes.subarray(0, taken));
    if ((long.left -= taken) > 0) return taken;
    this.long = undefined;
    this.addWord(long.pieces ? Buffer.concat(long.pieces, long.length) : NOTHING, taken, long.length);
    return taken;
  }

  private addWord(word: Buffer, end: number, length: number): void {
    const { words } = this;
    if (length > MAX_NAME_BYTES && words.length < 2) throw tooLarge();
    words.push(word);
    if (--this.wordsLeft > 0) return;
    this.onCommand(words, this.commandBytes);
    this.commandStart = this.offset + end;
  }
}

function tooLarge(): Damage {
  return new Damage('it claims a size that no backup has');
}

function badLength(): Damage {
  return new Damage('a length in it is wrong');
}
