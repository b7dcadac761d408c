import { refused } from '../model/errors.js';
import { unfinishedSlots } from '../model/moves.js';
import { exportCluster, formatClusterFile } from '../plan/formats/cluster-file.js';
import { printable } from '../terminal/printable.js';
import type { Result } from '../terminal/terminal.js';
import type { CliCommand } from './command.js';
import type { Session } from './session.js';

export function define(command: CliCommand): void {
  command
    .description('Print the product as a cluster file: with weights if its slots are split evenly, else with slots.')
    .option('--pin-slots', "always write each group's slots")
    .example('export > cluster.toml')
    .handle(run);
}

async function run(session: Session, { pinSlots = false }: { pinSlots?: boolean }): Promise<Result> {
  const topology = await (await session.cluster()).read();
  const [corrupt] = topology.corrupt;
  // Applied with --prune, a file that lacks a group would remove it.
  if (corrupt !== undefined) {
    throw refused('corrupt-node', `${corrupt.path} is corrupt: ${corrupt.reason}`, { hint: 'codis-admin check' });
  }
  if (unfinishedSlots(topology).length > 0) {
    session.terminal.warn('a move is unfinished, and the file shows the slots as they will be after it');
  }
  const file = exportCluster(topology, pinSlots);
  const toml = await formatClusterFile(file);
  return {
    json: {
      ...file,
      /** The text of the cluster file, whose keys are the other fields. */
      toml,
    },
    text: () => toml.split('\n').map(printable).join('\n'),
    verbatim: true,
  };
}
