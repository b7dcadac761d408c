/** Functions belong to a server, not to a slot, so keys would arrive where the code that uses them is missing. */
import type { Context } from '../live/context.js';
import { refused } from '../model/errors.js';
import { asFields, asList, asText, isReplyError } from '../remote/redis.js';
import type { RedisConnection, Reply } from '../remote/redis.js';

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

/** Refuses where a library of the source could not be loaded on the target without replacing one. Changes nothing. */
export async function findMissingLibraries({ remotes }: Context, { source, target }: Masters): Promise<Library[]> {
  const wanted = await readLibraries(await remotes.server(source));
  if (wanted === undefined || wanted.length === 0) return [];
  const present = await readLibraries(await remotes.server(target));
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

export async function copyFunctions(context: Context, ends: Masters): Promise<void> {
  for (const { name, code } of await findMissingLibraries(context, ends)) {
    await (await context.remotes.server(ends.target)).call(['FUNCTION', 'LOAD', code]).catch(async (error: unknown) => {
      // Two sources of one target can have the same library.
      if ((await findMissingLibraries(context, ends)).some((library) => library.name === name)) throw error;
    });
    context.report.note(`copied the functions of library ${name} to ${ends.target}`);
  }
}

/** Undefined where the server has no such command, or does not allow it. */
async function readLibraries(server: RedisConnection): Promise<Library[] | undefined> {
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
