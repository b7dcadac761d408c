/** Which arguments of a command are keys, as the server itself says. */
import { asList, asNumber, asText } from './redis.js';
import type { RedisConnection, Reply } from './redis.js';

interface CommandSpec {
  readonly name: string;
  readonly readOnly: boolean;
  /** 0 for no key. */
  readonly first: number;
  /** Negative counts from the end. */
  readonly last: number;
  readonly step: number;
}

/** By name in capitals; a subcommand is `OBJECT|ENCODING`. */
export type CommandTable = ReadonlyMap<string, CommandSpec>;

/** Where the number of keys stands, in the commands that have one. COMMAND on 3.2 cannot describe these. */
const KEY_COUNT_AT = new Map([
  ...'ZUNION ZINTER ZDIFF ZINTERCARD SINTERCARD LMPOP ZMPOP'.split(' ').map((name) => [name, 1] as const),
  ...'EVAL EVALSHA EVAL_RO EVALSHA_RO FCALL FCALL_RO BLMPOP BZMPOP ZUNIONSTORE ZINTERSTORE ZDIFFSTORE'
    .split(' ')
    .map((name) => [name, 2] as const),
]);
const SUBCOMMANDS_FIELD = 9;

export async function readCommandTable(connection: RedisConnection): Promise<CommandTable> {
  return new Map(specsOf(await connection.call(['COMMAND'])).map((spec) => [spec.name, spec]));
}

/** Indexes into `words`, whose first is the command. A malformed command has none, lest a value pass for a key. */
export function keyPositions(table: CommandTable, words: readonly string[]): number[] {
  const name = words[0]?.toUpperCase() ?? '';
  const countAt = KEY_COUNT_AT.get(name);
  if (countAt !== undefined) {
    const last = countAt + Number(words[countAt]);
    if (!Number.isInteger(last) || last >= words.length) return [];
    return [...(name.endsWith('STORE') ? [1] : []), ...positions(countAt + 1, last)];
  }
  if (name === 'XREAD' || name === 'XREADGROUP') {
    // The group's and the consumer's names come first, and may be any word.
    const options = name === 'XREAD' ? 1 : 4;
    const marker = words.findIndex((word, index) => index >= options && word.toUpperCase() === 'STREAMS');
    return marker < 0 ? [] : positions(marker + 1, marker + (words.length - marker - 1) / 2);
  }
  const own = table.get(name);
  const spec = own?.first === 0 ? table.get(`${name}|${words[1]?.toUpperCase()}`) : own;
  if (spec === undefined || spec.first === 0) return [];
  const last = spec.last < 0 ? words.length + spec.last : Math.min(spec.last, words.length - 1);
  return positions(spec.first, last, spec.step);
}

function specsOf(reply: Reply | undefined): CommandSpec[] {
  return asList(reply).flatMap((entry) => {
    const fields = asList(entry);
    const [name, , flags, first, last, step] = fields;
    const spec = {
      name: asText(name).toUpperCase(),
      readOnly: asList(flags).map(asText).includes('readonly'),
      first: asNumber(first),
      last: asNumber(last),
      step: Math.max(1, asNumber(step)),
    };
    return [spec, ...specsOf(fields[SUBCOMMANDS_FIELD])];
  });
}

function positions(first: number, last: number, step = 1): number[] {
  const found = [];
  for (let position = first; position <= last; position += step) found.push(position);
  return found;
}
