import { planResyncs } from '../edit/proxy.js';
import { ALL_SLOTS, formatSlots } from '../model/slots.js';
import { findGroup, parseGroupId, parseGroupIds, requireGroup, slotsOwnedBy } from '../model/topology.js';
import { planGroupRemoval } from '../plan/difference.js';
import { planDrain } from '../plan/slot-requests.js';
import { planRemovalResync } from '../replication/sentinels.js';
import { balanceTable, groupBalances } from '../terminal/plan.js';
import { table } from '../terminal/screen.js';
import type { Result } from '../terminal/terminal.js';
import type { CliCommand } from './command.js';
import type { Session } from './session.js';
import { chosenPacing, withPacingOptions } from './shared-options.js';
import type { PacingOptions } from './shared-options.js';

export function define(group: CliCommand): void {
  group.description('A group is one master and its replicas. It owns slots.').example('group list');
  group
    .command('add')
    .description('Add empty groups.')
    .argument('<gid...>', 'group ids, from 1 to 9999')
    .example('group add 1 2')
    .handle(add);
  group
    .command('list')
    .description('List the groups, with their slots and servers.')
    .example('group list')
    .handle(list);
  defineDrain(group.command('drain'));
  group
    .command('remove')
    .description('Remove a group that has no slots, with its servers. The servers keep running.')
    .argument('<gid>', 'the group id', parseGroupId)
    .option('--force', 'without asking the proxies whether they still route to it')
    .example('group remove 3 --yes')
    .handle(remove);
  group
    .command('resync')
    .description("Push a group's routes to every proxy.")
    .argument('[gid]', 'the group id; every group by default', parseGroupId)
    .example('group resync 1')
    .handle(resync);
}

function add(session: Session, _options: object, words: string[]): Promise<Result> {
  const ids = parseGroupIds(words);
  return session.edit({
    unchanged: ids.length === 1 ? `group ${ids[0]} exists` : `groups ${ids.join(', ')} exist`,
    plan: (topology) => ids.filter((id) => !findGroup(topology, id)).map((group) => ({ kind: 'add-group', group })),
  });
}

async function list(session: Session): Promise<Result> {
  const topology = await (await session.cluster()).read();
  const groups = topology.groups.map(({ id, servers }) => ({
    id,
    slotCount: slotsOwnedBy(topology, id).length,
    slots: formatSlots(slotsOwnedBy(topology, id)),
    servers: servers.map(({ server }) => server),
    drained: topology.journal.drained.includes(id),
  }));
  const rows = groups.map(({ id, slotCount, slots, servers: [master, ...replicas], drained }) => [
    id,
    master ?? '-',
    replicas.join(',') || '-',
    slotCount,
    slots || (drained ? 'drained' : '-'),
  ]);
  return {
    json: {
      /** `slots` has ranges, and `servers` has the master first. */
      groups,
    },
    text: (screen) => table(screen, ['GROUP', 'MASTER', 'REPLICAS', 'SLOTS', 'RANGES'], rows),
  };
}

function remove(session: Session, { force = false }: { force?: boolean }, group: number): Promise<Result> {
  return session.edit({
    ask: true,
    unchanged: `group ${group} does not exist`,
    async plan(topology) {
      const found = findGroup(topology, group);
      return found ? planGroupRemoval(found, force) : planRemovalResync(await session.cluster(), topology, force);
    },
  });
}

function resync(session: Session, _options: object, id?: number): Promise<Result> {
  return session.edit({
    unchanged: 'there are no groups',
    plan(topology) {
      const groups = id === undefined ? topology.groups : [requireGroup(topology, id)];
      return groups.map((group) => ({ kind: 'resync-group', group: group.id }));
    },
  });
}

function defineDrain(command: CliCommand): void {
  withPacingOptions(command)
    .description('Move all the slots of some groups to the rest. They stay empty until given a weight or slots.')
    .argument('<gid...>', 'the groups to empty')
    .example('group drain 3 4 --batch 25 --pause 30s')
    .handle(drain);
}

async function drain(session: Session, options: PacingOptions, words: string[]): Promise<Result> {
  const ids = parseGroupIds(words);
  const cluster = await session.cluster();
  return session.edit({
    ask: true,
    pacing: chosenPacing(options),
    unchanged: ids.length === 1 ? `group ${ids[0]} is drained` : `groups ${ids.join(', ')} are drained`,
    plan(topology) {
      const changes = planDrain(topology, ids);
      // A dashboard alone has nowhere to keep the marks, so there an empty group is as drained as it can be.
      const isDone = changes.every(({ kind }) => kind === 'set-drained' && cluster.store === undefined);
      return isDone ? planResyncs(cluster, topology, ALL_SLOTS) : changes;
    },
    preview: balanceTable,
    json: (outcome) => ({ groups: groupBalances(outcome) }),
  });
}
