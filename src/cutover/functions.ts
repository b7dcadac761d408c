/** A key of any group can land on any master of the target, so each master needs the functions of all groups. */
import type { Context } from '../clients/context.js';
import type { RedisConnection } from '../clients/redis.js';
import { allEnded } from '../model/stop.js';
import type { Endpoints } from '../sync/sides.js';
import { compareLibraries, copyLibraries, readLibraries } from '../transfer/redis/functions.js';

/** Changes nothing. Gives the sources that have libraries. */
export async function refuseFunctionConflicts({ remotes }: Context, endpoints: Endpoints): Promise<RedisConnection[]> {
  const servers = await allEnded(endpoints.sources.map(({ master }) => remotes.server(master)));
  const libraries = await allEnded(servers.map(readLibraries));
  const sources = servers.filter((_, index) => libraries[index]?.length);
  const masters = (await endpoints.target.masters()).map(({ control }) => control);
  for (const [index, source] of sources.entries()) {
    await allEnded([...sources.slice(0, index), ...masters].map((other) => compareLibraries(source, other)));
  }
  return sources;
}

/** Left until the switch: none is ever replaced, so an early copy would conflict with a later version. */
export async function copyFunctionsToTarget(context: Context, endpoints: Endpoints): Promise<void> {
  const masters = await endpoints.target.masters();
  for (const source of await refuseFunctionConflicts(context, endpoints)) {
    await allEnded(masters.map(({ control }) => copyLibraries(context.report, source, control)));
  }
}
