/** Values as people type and paste them: from a wiki, a chat, or a Chinese keyboard. */
import type { ErrorCode } from './error-codes.js';
import { usage } from './errors.js';

/** A list of every slot, each with a comma and a space, takes 5,033 characters. */
const MAX_CHARACTERS = 20_000;
const MAX_CHARACTERS_SHOWN = 40;
const FULL_WIDTH_OFFSET = 0xfee0;

interface LookAlike {
  readonly pattern: RegExp;
  readonly name: string;
  readonly plain: (character: string) => string;
}

/** Not Unicode's own folding, which would read `10²` as 102. */
const LOOK_ALIKES: readonly LookAlike[] = [
  { pattern: /[\u2010-\u2015\u2212]/gu, name: 'a typographic dash', plain: () => '-' },
  { pattern: /[\u201c-\u201f«»「」]/gu, name: 'a curly quote', plain: () => '"' },
  { pattern: /[\u2018-\u201b]/gu, name: 'a curly quote', plain: () => "'" },
  { pattern: /、/gu, name: 'a Chinese comma', plain: () => ',' },
  { pattern: /。/gu, name: 'a Chinese full stop', plain: () => '.' },
  { pattern: /【/gu, name: 'a Chinese bracket', plain: () => '[' },
  { pattern: /】/gu, name: 'a Chinese bracket', plain: () => ']' },
  { pattern: /〜/gu, name: 'a wave dash', plain: () => '~' },
  {
    pattern: /[\uff01-\uff5e]/gu,
    name: 'a full-width character',
    plain: (character) => String.fromCharCode(character.charCodeAt(0) - FULL_WIDTH_OFFSET),
  },
  { pattern: /(?! )\p{Z}/gu, name: 'invisible or looks like a space', plain: () => ' ' },
  { pattern: /\p{Cf}/gu, name: 'invisible', plain: () => '' },
];

/** Replaces look-alike characters with ASCII. */
export function withPlainCharacters(text: string): string {
  if (!/[^\t-~]/.test(text)) return text;
  return LOOK_ALIKES.reduce((plain, each) => plain.replace(each.pattern, each.plain), text);
}

/** A value in plain characters, with single spaces, and no quotes around it. Never for a password, a key or a path. */
export function normalizeInput(text: string): string {
  if (text.length > MAX_CHARACTERS) throw usage('too-large', 'a value is longer than the limit of 20,000 characters');
  const plain = withPlainCharacters(text).replace(/\s+/g, ' ').trim();
  return /^(["'`]).*\1$/.test(plain) ? plain.slice(1, -1).trim() : plain;
}

/** Names a refused value in a message. Text with letters or symbols is not quoted, since it may be a password. */
export function describeValue(value: string): string {
  return value.length <= MAX_CHARACTERS_SHOWN && /^[\d .,;%=+-]*$/.test(value) ? `"${value}"` : 'the value given';
}

/** Names the first character that looks like a plain one and is not, and says what to type. */
export function describeLookAlike(text: string): string | undefined {
  const [first] = LOOK_ALIKES.map((each) => ({ ...each, at: text.search(each.pattern) }))
    .filter(({ at }) => at >= 0)
    .sort((a, b) => a.at - b.at);
  if (first === undefined) return undefined;
  const character = String.fromCodePoint(text.codePointAt(first.at) ?? 0);
  const plain = first.plain(character);
  if (plain.trim() !== '') return `${codeOf(character)} (${character}) is ${first.name}; type a plain ${plain}`;
  return `${codeOf(character)} is ${first.name}; delete it${plain === '' ? '' : ', or type a plain space'}`;
}

/** The end of a message that refuses a value. It is empty unless the value has a character outside ASCII. */
export function nonAsciiNote(value: string): string {
  const [character] = /[^ -~]/u.exec(value) ?? [];
  return character === undefined ? '' : `; it has the character ${codeOf(character)}`;
}

/** Takes a choice in any case, and with `_` or a space for `-`. */
export function parseChoice<Choice extends string>(text: string, choices: readonly Choice[], what: string): Choice {
  const value = normalizeInput(text);
  const bare = (word: string): string => word.toLowerCase().replace(/(?<=\w)[ _-](?=\w)/g, '');
  const choice = choices.find((each) => bare(each) === bare(value));
  if (choice !== undefined) return choice;
  throw usage('usage', `${what} must be one of ${choices.join(', ')}${nonAsciiNote(value)}`);
}

/**
 * Splits at commas, semicolons and spaces; a comma may end the list. An empty item is kept, to be refused: it may be an
 * unset shell variable.
 */
export function splitList(value: string): string[] {
  return value.replace(/(?<=.) ?[,;]$/, '').split(/ ?[,;] ?| /);
}

/** In a list of numbers, `1,023` may be one number or two. `1,100` is always two. */
export function refuseGroupedDigits(list: string, code: ErrorCode): void {
  const [grouped] = /(?<!\d)[1-9]\d{0,2}[, ]0\d\d(?!\d)/.exec(list) ?? [];
  if (grouped === undefined) return;
  const [first, second] = grouped.split(/[, ]/);
  throw usage(
    code,
    `"${grouped}" is ambiguous: write ${first}${second} for one number, or ${first},${Number(second)} for two`,
  );
}

function codeOf(character: string): string {
  return `U+${(character.codePointAt(0) ?? 0).toString(16).toUpperCase().padStart(4, '0')}`;
}
