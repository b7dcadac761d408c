/** Reads MONITOR's lines from the socket. ioredis would split some keys wrongly, and keep any value whole. */
import { failed } from '../model/errors.js';
import type { RedisConnection } from './redis.js';

export interface MonitoredCommand {
  readonly database: number;
  /** Whether a Lua script ran the command. */
  readonly inScript: boolean;
  /** The command and its arguments, still escaped. They hold values and passwords: never show them. */
  readonly words: readonly string[];
}

/** The rest of a longer line is dropped, with any keys in it. */
const LONGEST_LINE = 1024 * 1024;
const HEADER = /^\+[\d.]+ \[(\d+) (lua\])?/;
const ESCAPES: Readonly<Record<string, string>> = { n: '\n', r: '\r', t: '\t', a: '\x07', b: '\b' };

/** Reports every command that the server runs until `until` settles, and then closes the connection. */
export async function monitor(
  connection: RedisConnection,
  until: Promise<void>,
  listener: (command: MonitoredCommand) => void,
): Promise<void> {
  let line = '';
  let refuse: (error: Error) => void;
  const refusal = new Promise<never>((_, reject) => (refuse = reject));

  function endLine(): void {
    const header = HEADER.exec(line);
    if (header !== null)
      listener({ database: Number(header[1]), inScript: header[2] !== undefined, words: wordsOf(line) });
    else if (line.startsWith('-')) {
      refuse(failed('redis-error', `server ${connection.address} refused MONITOR: ${line.slice(1).trim()}`));
    }
    line = '';
  }

  const streaming = connection.stream('MONITOR', (chunk) => {
    for (const [index, part] of chunk.toString('latin1').split('\n').entries()) {
      if (index > 0) endLine();
      if (line.length < LONGEST_LINE) line += part;
    }
  });
  await Promise.race([until, refusal, streaming]).finally(() => connection.close());
}

/** The words of a line as the RESP reader gives it, if a script ran that command. */
export function scriptCommandOf(line: Buffer): { database: number; words: Buffer[] } | undefined {
  const text = line.toString('latin1');
  const [, database, script] = HEADER.exec(`+${text}`) ?? [];
  return script === undefined ? undefined : { database: Number(database), words: wordsOf(text).map(argumentBytes) };
}

export function argumentBytes(word: string): Buffer {
  const text = word.replace(/\\(?:x(..)|(.))/g, (_, hex: string | undefined, character: string) =>
    hex === undefined ? (ESCAPES[character] ?? character) : String.fromCharCode(parseInt(hex, 16)),
  );
  return Buffer.from(text, 'latin1');
}

/** The text between each pair of unescaped quotes. */
function wordsOf(line: string): string[] {
  const words: string[] = [];
  let start = -1;
  for (let quote = line.indexOf('"'); quote >= 0; quote = line.indexOf('"', quote + 1)) {
    let backslashes = 0;
    while (line[quote - backslashes - 1] === '\\') backslashes++;
    if (backslashes % 2 === 1) continue;
    if (start >= 0) words.push(line.slice(start, quote));
    start = start < 0 ? quote + 1 : -1;
  }
  return words;
}
