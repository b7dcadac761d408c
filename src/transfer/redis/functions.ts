/** Functions belong to a server, not to a slot, so keys would arrive where the code that uses them is missing. */
import type { Context } from '../../clients/context.js';
import { isReplyError } from '../../clients/redis.js';
import type { RedisConnection } from '../../clients/redis.js';
import { asFields, asList, asText } from '../../clients/resp.js';
import type { Reply } from '../../clients/resp.js';
import { refused } from '../../model/errors.js';
import type { Reporter } from '../../model/progress.js';

interface Library {
  readonly name: string;
  readonly functions: readonly string[];
  readonly code: Buffer;
}

/** The addresses of the two masters. */
interface Masters {
  readonly source: string;
  readonly target: string;
}

export async function findMissingLibraries({ remotes }: Context, { source, target }: Masters): Promise<Library[]> {
  return compareLibraries(await remotes.server(source), await remotes.server(target));
}

export async function copyFunctions({ remotes, report }: Context, { source, target }: Masters): Promise<void> {
  await copyLibraries(report, await remotes.server(source), await remotes.server(target));
}

/** Returns those that the target lacks. Refuses where one could not be loaded without replacing another. */
export async function compareLibraries(from: RedisConnection, to: RedisConnection): Promise<Library[]> {
  const [source, target] = [from.address, to.address];
  const wanted = await readLibraries(from);
  if (wanted === undefined || wanted.length === 0) return [];
  const present = await readLibraries(to);
  if (present === undefined) {
    throw refused('function-conflict', `${source} has functions, which ${target} does not take`, {
      hint: 'allow FUNCTION on the target, or delete the libraries on the source if no client calls them',
    });
  }
  const missing = wanted.filter(({ code }) => !present.some((library) => library.code.equals(code)));
  for (const { name, functions } of missing) {
    const rival = present.find((other) => other.name === name || other.functions.some((f) => functions.includes(f)));
    if (rival === undefined) continue;
    const message = `library ${name} on ${source} conflicts with library ${rival.name} on ${target}`;
    throw refused('function-conflict', message, {
      hint: 'load the same code on both with FUNCTION LOAD REPLACE, then run the command again',
    });
  }
  return missing;
}

export async function copyLibraries(report: Reporter, from: RedisConnection, to: RedisConnection): Promise<void> {
  for (const { name, code } of await compareLibraries(from, to)) {
    await to.call(['FUNCTION', 'LOAD', code]).catch(async (error: unknown) => {
      // Two sources of one target can have the same library.
      if ((await compareLibraries(from, to)).some((library) => library.name === name)) throw error;
    });
    report.note(`copied the functions of library ${name} to ${to.address}`);
  }
}

/** Undefined where the server has no such command, or does not allow it. */
export async function readLibraries(server: RedisConnection): Promise<Library[] | undefined> {
  let reply: Reply;
  try {
    reply = await server.call(['FUNCTION', 'LIST', 'WITHCODE']);
  } catch (error) {
    if (isReplyError(error, /unknown command|^NOPERM/i)) return undefined;
    throw error;
  }
  return asList(reply)
    .map(asFields)
    .map((library) => ({
      name: asText(library.get('library_name')),
      functions: asList(library.get('functions')).map((each) => asText(asFields(each).get('name')).toLowerCase()),
      code: library.get('library_code') as Buffer,
    }));
}
