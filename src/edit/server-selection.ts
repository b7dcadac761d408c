/** The servers that `--group` and `--server` name. */
import type { Context } from '../clients/context.js';
import { refused } from '../model/errors.js';
import { requireGroup } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { requireMember } from './server.js';

/** Each list narrows the choice, unless it is empty. */
export interface ServerSelection {
  readonly groups: readonly number[];
  readonly servers: readonly string[];
}

export interface SelectedServer {
  readonly address: string;
  readonly group: number;
  readonly role: 'master' | 'replica';
}

/** In the order of the metadata. */
export async function selectServers(
  context: Context,
  topology: Topology,
  { groups, servers }: ServerSelection,
): Promise<SelectedServer[]> {
  for (const id of groups) requireGroup(topology, id);
  const isInGroups = (id: number): boolean => groups.length === 0 || groups.includes(id);
  const named = new Set<string>();
  for (const name of servers) {
    const { group, member } = await requireMember(context, topology, name);
    if (!isInGroups(group.id)) {
      throw refused('server-missing', `server ${name} is in group ${group.id}, which --group leaves out`, {
        hint: 'codis-admin server list',
      });
    }
    named.add(member.server);
  }
  const selected = topology.groups
    .flatMap(({ id, servers: members }) =>
      members.map(({ server }, index): SelectedServer => ({
        address: server,
        group: id,
        role: index === 0 ? 'master' : 'replica',
      })),
    )
    .filter(({ address, group }) => isInGroups(group) && (named.size === 0 || named.has(address)));
  if (selected.length > 0) return selected;
  const who = groups.length === 0 ? `product ${topology.product}` : `group ${groups.join(', ')}`;
  throw refused('group-empty', `${who} has no server`, { hint: 'codis-admin group list' });
}
