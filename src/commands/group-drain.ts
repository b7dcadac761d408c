import { planResyncs } from '../edit/proxy-plans.js';
import { ALL_SLOTS } from '../model/slots.js';
import { parseGroupIds } from '../model/topology.js';
import { planDrain } from '../plan/rebalance.js';
import { balanceTable, groupBalances } from '../terminal/balance.js';
import type { Result } from '../terminal/terminal.js';
import type { CliCommand } from './command.js';
import type { Session } from './session.js';
import { chosenPacing, withPacingOptions } from './slot-options.js';
import type { PacingOptions } from './slot-options.js';

export function defineDrain(command: CliCommand): void {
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
