import { planFile, planSaved } from '../edit/apply.js';
import type { Edit } from '../edit/edit.js';
import { usage } from '../model/errors.js';
import { parseClusterFile } from '../plan/formats/cluster-file.js';
import { isSavedPlan, parseSavedPlan } from '../plan/formats/saved-plan.js';
import type { Cluster } from '../product/cluster.js';
import { balanceTable, groupBalances } from '../terminal/plan.js';
import type { Result } from '../terminal/terminal.js';
import type { CliCommand } from './command.js';
import { inputName, readTomlFile } from './input-file.js';
import type { Session } from './session.js';
import { chosenPacing, withPacingOptions } from './shared-options.js';
import type { PacingOptions } from './shared-options.js';

export interface ApplyOptions extends PacingOptions {
  readonly prune?: boolean;
}

/** A saved plan that builds 1024 groups of three servers takes under 1 MB. */
const MAX_FILE_BYTES = 4 * 1024 ** 2;

export function define(command: CliCommand): void {
  command
    .description(
      'Bring the product to a cluster file, creating it if need be, or carry out a plan saved by plan --out. ' +
        'After any failure, run the same command again.',
    )
    .argument('<file>', 'a cluster file, or a saved plan; - for stdin')
    .option('--prune', 'drain and remove what the file leaves out');
  withPacingOptions(command)
    .example('apply cluster.toml', 'apply cluster.toml --prune --batch 25 --pause 30s --yes', 'apply plan.json --yes')
    .handle(run);
}

async function run(session: Session, options: ApplyOptions, path: string): Promise<Result> {
  const { edit } = await editFromFile(session, options, path);
  return session.edit({
    ...edit,
    ask: true,
    unchanged: `the cluster matches ${inputName(path)}`,
    preview: balanceTable,
    json: (outcome) => ({ groups: groupBalances(outcome) }),
  });
}

/** Shared with `plan`, so that what it shows is what `apply` does. A bad file fails here, before anything connects. */
export async function editFromFile(
  session: Session,
  options: ApplyOptions,
  path: string,
): Promise<{ cluster: Cluster; edit: Omit<Edit, 'dryRun'> }> {
  const { prune = false } = options;
  const text = await readTomlFile(path, session.terminal.io, MAX_FILE_BYTES);
  const name = inputName(path);
  const input = isSavedPlan(text) ? parseSavedPlan(text, name) : await parseClusterFile(text, name);
  const chosen = session.settings.product;
  if (input.product !== undefined && chosen !== undefined && input.product !== chosen) {
    throw usage('wrong-product', `${name} is for product ${input.product}, but the product given is ${chosen}`, {
      hint: `correct the file, or pass --product ${input.product}`,
    });
  }
  if (prune && 'changes' in input) session.terminal.note('--prune adds nothing to a saved plan');
  const cluster = await session.cluster(input.product);
  const plan: Edit['plan'] = (topology, exists) =>
    'changes' in input
      ? planSaved(cluster, topology, { saved: input, exists })
      : planFile(cluster, topology, { file: input, exists, prune });
  return { cluster, edit: { plan, allowMissing: true, pacing: chosenPacing(options) } };
}
