/** A key of any group can land on any master of the target, so each master needs the functions of all groups. */
import type { Context } from '../clients/context.js';
import type { RedisConnection } from '../clients/redis.js';
import { deleteLibraryCopies } from '../deletion/target-copies.js';
import { failed } from '../model/errors.js';
import { allEnded } from '../model/stop.js';
import type { Endpoints } from '../sync/sides.js';
import type { TargetClient } from '../target/client.js';
import { Ledger } from '../target/ledger.js';
import type { TargetNode } from '../target/node.js';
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

/**
 * Left until the switch. No library is ever replaced, so an early copy would conflict with a later version; and a script
 * cannot be removed again after a rehearsal.
 */
export async function copyFunctionsToTarget(context: Context, endpoints: Endpoints): Promise<void> {
  const { target, scripts } = endpoints;
  const [masters, ledger] = [await target.masters(), new Ledger(target, 0)];
  for (const source of await refuseFunctionConflicts(context, endpoints)) {
    const copy = async ({ address, control }: TargetNode): Promise<void> => {
      const missing = await compareLibraries(source, control);
      await ledger.call(missing.map(({ code }) => ledger.fact('SADD', loadedOn(address, code))));
      await copyLibraries(context.report, source, control);
    };
    await allEnded(masters.map(copy));
  }
  await scripts?.loadOnto(target, context.report);
}

/** The names of the libraries that some master has from a cutover. */
export async function findCopiedLibraries(target: TargetClient): Promise<string[]> {
  return [...new Set((await allEnded((await target.masters()).map((node) => copiedTo(target, node)))).flat())];
}

/** Gives how many there were. */
export async function removeCopiedLibraries(target: TargetClient): Promise<number> {
  const names = await findCopiedLibraries(target);
  for (const node of await target.masters()) await deleteLibraryCopies(node.control, await copiedTo(target, node));
  const [left] = await findCopiedLibraries(target);
  if (left === undefined) return names.length;
  throw failed('target-changed', `the target ${target.name} still has library ${left}`);
}

async function copiedTo(target: TargetClient, { address, control }: TargetNode): Promise<string[]> {
  const ledger = new Ledger(target, 0);
  // After a failover, the master that got the library is a replica.
  const servers = [address, ...target.replicasOf(address)];
  const names: string[] = [];
  for (const { name, code } of (await readLibraries(control)) ?? []) {
    const found = await ledger.call(servers.map((server) => ledger.fact('SISMEMBER', loadedOn(server, code))));
    if (found.includes(1)) names.push(name);
  }
  return names;
}

function loadedOn(server: string, code: Buffer): string {
  return `library/${server}/${code.toString('latin1')}`;
}
