/** Redis 7's function libraries. A key can be restored onto any master, so each needs those of all groups. */
import type { Context } from '../clients/context.js';
import { isReplyError } from '../clients/redis.js';
import { failed, messageOf, refused } from '../model/errors.js';
import { allEnded } from '../model/stop.js';
import type { SourceGroup } from '../product/sources.js';
import { readLibraries } from '../transfer/redis/functions.js';

const KEYS_ONLY_HINT = "to restore only the keys, add --match '*'";

/** The code of each library. Masters differ while a new version is being loaded, which must not cost a backup. */
export async function collectLibraries(
  { remotes, report }: Context,
  sources: readonly SourceGroup[],
): Promise<Buffer[]> {
  const lists = await allEnded(sources.map(({ master }) => remotes.withConnection(master, readLibraries)));
  const taken = new Map<string, { code: Buffer; group: number }>();
  for (const [index, { group, master, info }] of sources.entries()) {
    if (lists[index] === undefined && Number(info.fields.get('number_of_libraries')) > 0) {
      report.warn(`${master} has functions but does not allow FUNCTION LIST, so the backup lacks them`);
    }
    for (const { name, code } of lists[index] ?? []) {
      const first = taken.get(name) ?? { code, group };
      taken.set(name, first);
      if (first.code.equals(code)) continue;
      report.warn(`library ${name} differs on group ${group}; the backup has that of group ${first.group}`);
    }
  }
  return [...taken.values()].map(({ code }) => code);
}

export async function requireFunctions({ remotes }: Context, master: string): Promise<void> {
  if ((await remotes.withConnection(master, readLibraries)) !== undefined) return;
  throw refused('function-conflict', `the backup has functions, which ${master} does not take`, {
    hint: KEYS_ONLY_HINT,
  });
}

/** It replaces none, since clients may be calling a newer version. Gives how many of them every master has now. */
export async function restoreLibraries(
  { remotes, report }: Context,
  sources: readonly SourceGroup[],
  libraries: readonly Buffer[],
): Promise<number> {
  if (libraries.length === 0) return 0;
  const restoreOn = ({ master }: SourceGroup): Promise<Buffer[]> =>
    remotes.withConnection(master, async (server) => {
      const findMissing = async (): Promise<Buffer[]> => {
        const present = (await readLibraries(server)) ?? [];
        return libraries.filter((code) => !present.some((library) => library.code.equals(code)));
      };
      const kept: Buffer[] = [];
      for (const code of await findMissing()) {
        await server.call(['FUNCTION', 'LOAD', code]).catch((error: unknown) => {
          if (!isReplyError(error, /^ERR/)) throw error;
          if (!isReplyError(error, /^ERR (Library|Function) \S+ already exists/))
            throw failed('function-conflict', messageOf(error), { hint: KEYS_ONLY_HINT });
          kept.push(code);
          report.warn(`${messageOf(error)}; its own code is kept`);
        });
      }
      if ((await findMissing()).every((code) => kept.includes(code))) return kept;
      throw failed('target-changed', `${master} lacks a library that it has loaded`, { hint: 'run the command again' });
    });
  return libraries.length - new Set((await allEnded(sources.map(restoreOn))).flat()).size;
}
