import { Option } from 'commander';
import { planResyncs } from '../edit/proxy.js';
import { ALL_SLOTS } from '../model/slots.js';
import { parseGroupId, UNASSIGNED } from '../model/topology.js';
import { planAssignment } from '../plan/slot-requests.js';
import type { Result } from '../terminal/terminal.js';
import type { CliCommand } from './command.js';
import type { Session } from './session.js';
import { chosenSlots, withSlotOptions } from './shared-options.js';
import type { SlotOptions } from './shared-options.js';

interface Options extends SlotOptions {
  readonly group?: number;
  readonly offline?: boolean;
  readonly force?: boolean;
}

export function define(command: CliCommand): void {
  withSlotOptions(command)
    .description(
      'Assign slots without moving keys: by default all slots, split evenly over the groups that have a server. ' +
        'Slots that hold keys are refused; move those with slot-migrate.',
    )
    .option('--group <gid>', 'the group that gets the slots', parseGroupId)
    .addOption(new Option('--offline', 'leave the slots with no group').conflicts('group'))
    .option('--force', 'give up the keys of a group that is lost for good')
    .example('slot-init', 'slot-init --from 0 --to 1023 --group 1')
    .handle(run);
}

async function run(session: Session, options: Options): Promise<Result> {
  const slots = chosenSlots(options) ?? ALL_SLOTS;
  const { force = false } = options;
  const cluster = await session.cluster();
  return session.edit({
    ask: force,
    unchanged: 'the slots are assigned as asked',
    async plan(topology) {
      const changes = planAssignment(topology, { slots, force, group: options.offline ? UNASSIGNED : options.group });
      // A run that died may have stored some of the slots, and left them locked or unpushed.
      const changing = new Set(changes.flatMap((change) => (change.kind === 'assign-slots' ? change.slots : [])));
      const stored = slots.filter((slot) => !changing.has(slot));
      return stored.length === 0 ? changes : [...changes, ...(await planResyncs(cluster, topology, stored))];
    },
  });
}
