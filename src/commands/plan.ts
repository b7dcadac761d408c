import { realpath, writeFile } from 'node:fs/promises';
import { savePlan } from '../edit/apply.js';
import { editCluster } from '../edit/edit.js';
import { failed, messageOf, usage } from '../model/errors.js';
import { shellWord } from '../model/shell.js';
import { formatSavedPlan } from '../plan/formats/saved-plan.js';
import { joinLines } from '../terminal/layout.js';
import { balanceTable, changeLines, forecastView, groupBalances } from '../terminal/plan.js';
import { printable } from '../terminal/printable.js';
import type { Result } from '../terminal/terminal.js';
import { editFromFile } from './apply.js';
import type { ApplyOptions } from './apply.js';
import type { CliCommand } from './command.js';
import { inputName } from './input-file.js';
import type { Session } from './session.js';
import { withPacingOptions } from './shared-options.js';

interface Options extends ApplyOptions {
  readonly out?: string;
}

export function define(command: CliCommand): void {
  command
    .description(
      'Show what apply would do, after the same checks against the real servers, with a forecast at the given pace. ' +
        'It takes no lock, and exits 5 if there is a difference.',
    )
    .argument('<file>', 'a cluster file, or a saved plan; - for stdin')
    .option('--prune', 'plan to drain and remove what the file leaves out')
    .option('--out <file>', 'save the plan, for apply to carry out as it is');
  withPacingOptions(command).example('plan cluster.toml', 'plan cluster.toml --prune --out plan.json').handle(run);
}

async function run(session: Session, options: Options, path: string): Promise<Result> {
  const { cluster, edit } = await editFromFile(session, options, path);
  const out = session.options.dryRun ? undefined : options.out;
  if (out !== undefined && (await isSameFile(out, path))) throw usage('usage', `--out would overwrite ${path}`);
  const outcome = await editCluster(cluster, { ...edit, dryRun: true });
  // Even an empty plan is saved, so that a pipeline never applies an older one.
  if (out !== undefined) await write(out, formatSavedPlan(await savePlan(cluster, outcome)));
  const { changes, estimate, otherRun } = outcome;
  const differs = changes.length > 0;
  return {
    exitCode: differs ? 5 : undefined,
    json: {
      differs,
      changes,
      estimate,
      groups: groupBalances(outcome),
      /** The path of `--out`. */
      saved: out,
      otherRun,
    },
    text(screen) {
      if (!differs) return `No difference: the cluster matches ${printable(inputName(path))}.`;
      return joinLines(
        balanceTable(screen, outcome),
        changeLines(screen.style.yellow('would'), changes),
        estimate && forecastView(screen, estimate),
        otherRun === undefined
          ? out && `To carry this out: codis-admin apply ${printable(shellWord(out))}`
          : 'Another run is under way. Plan again once it has ended.',
      );
    },
  };
}

function isSameFile(a: string, b: string): Promise<boolean> {
  return Promise.all([realpath(a), realpath(b)]).then(
    ([first, second]) => first === second,
    () => false,
  );
}

async function write(path: string, text: string): Promise<void> {
  try {
    await writeFile(path, text);
  } catch (error) {
    throw failed('cannot-write', `cannot save the plan: ${messageOf(error)}`, { hint: 'give --out another path' });
  }
}
