/** Which arguments of a command are keys. The server says so, except where their place depends on the arguments. */
import type { RedisConnection } from './redis.js';
import { requirePackage } from './require.js';
import { asList, asNumber, asText } from './resp.js';
import type { Reply } from './resp.js';

/** A command's name, then its arguments. */
type Words = readonly (string | Buffer)[];
type KeyLibrary = typeof import('@ioredis/commands');

interface CommandSpec {
  readonly name: string;
  readonly readOnly: boolean;
  readonly keyPositions: (words: Words) => number[];
}

/** By name in capitals; a subcommand is `OBJECT|ENCODING`. */
export type CommandTable = ReadonlyMap<string, CommandSpec>;

const SUBCOMMANDS_FIELD = 9;

export async function readCommandTable(connection: RedisConnection): Promise<CommandTable> {
  const library = requirePackage('@ioredis/commands') as KeyLibrary;
  return new Map(specsOf(await connection.call(['COMMAND']), library).map((spec) => [spec.name, spec]));
}

/** Indexes into `words`. An unknown or malformed command has none, so that a value is never taken for a key. */
export function keyPositions(table: CommandTable, words: Words): number[] {
  const name = String(words[0]).toUpperCase();
  const own = table.get(name)?.keyPositions(words) ?? [];
  return own.length > 0 ? own : (table.get(`${name}|${String(words[1]).toUpperCase()}`)?.keyPositions(words) ?? []);
}

function specsOf(reply: Reply | undefined, library: KeyLibrary): CommandSpec[] {
  return asList(reply).flatMap((entry) => {
    const fields = asList(entry);
    const name = asText(fields[0]).toUpperCase();
    const flags = asList(fields[2]).map(asText);
    const [first = 0, last = 0, step = 0] = fields.slice(3, 6).map(asNumber);
    // The library takes the patterns of SORT for keys.
    const isMovable = flags.includes('movablekeys') && !name.startsWith('SORT');
    const spec: CommandSpec = {
      name,
      readOnly: flags.includes('readonly'),
      keyPositions: isMovable
        ? (words) => movablePositions(library, name.toLowerCase(), words)
        : (words) => fixedPositions(first, last < 0 ? words.length + last : Math.min(last, words.length - 1), step),
    };
    return [spec, ...specsOf(fields[SUBCOMMANDS_FIELD], library)];
  });
}

/** `first` is 0 in a command without keys. */
function fixedPositions(first: number, last: number, step: number): number[] {
  const found = [];
  for (let position = first; first > 0 && position <= last; position += Math.max(1, step)) found.push(position);
  return found;
}

function movablePositions(library: KeyLibrary, name: string, words: Words): number[] {
  if (!library.exists(name)) return [];
  // The library counts up to any number of keys that a client claims, so cap the claim.
  const args = words.slice(1).map((word) => (Number(word) > words.length ? words.length : word));
  const found = library.getKeyIndexes(name, args).map((index) => index + 1);
  return found.every((position) => position < words.length) ? found : [];
}
