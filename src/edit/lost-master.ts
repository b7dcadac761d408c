/** The advice for a command that needs a group's master, when that master does not answer. */
import type { Context } from '../clients/context.js';
import { describeSlots } from '../model/change.js';
import { hasCode } from '../model/errors.js';
import { shellWord } from '../model/shell.js';
import { requireGroup, requireMaster, slotsOwnedBy } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { infoIfAlive, keyCount } from '../replication/links.js';

/** The group's other server that answers and has the most keys. */
export async function findSurvivor(context: Context, topology: Topology, group: number): Promise<string | undefined> {
  const others = requireGroup(topology, group).servers.slice(1);
  const infos = await Promise.all(others.map(({ server }) => infoIfAlive(context, server).catch(() => undefined)));
  return infos.flatMap((info) => info ?? []).sort((a, b) => keyCount(b) - keyCount(a))[0]?.address;
}

/** `spare` is a server that the operator has at hand. */
export async function lostMasterHint(
  context: Context,
  topology: Topology,
  group: number,
  spare = 'ADDR',
): Promise<string> {
  const survivor = await findSurvivor(context, topology, group);
  const promote = `codis-admin server promote ${shellWord(survivor ?? spare)} --force`;
  if (survivor !== undefined) return `first replace it, which gives up what ${survivor} lacks: ${promote}`;
  const add = `codis-admin server add ${shellWord(spare)} --group ${group} --force`;
  return `start it again; if it is gone for good${describeLoss(topology, group)}: ${add}, then: ${promote}`;
}

/** Adds the recovery hint to an error that says that the master is unreachable. */
export async function withLostMasterHint(
  context: Context,
  topology: Topology,
  group: number,
  error: unknown,
  spare?: string,
): Promise<unknown> {
  const isMasters =
    hasCode(error, 'server-unreachable') && error.message.includes(` ${requireMaster(topology, group)} `);
  return isMasters ? error.withHint(await lostMasterHint(context, topology, group, spare)) : error;
}

function describeLoss(topology: Topology, group: number): string {
  const slots = slotsOwnedBy(topology, group);
  return slots.length === 0 ? '' : `, and the data of ${describeSlots(slots)} with it`;
}
