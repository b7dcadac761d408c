/** The screens of `key import` and `key export`. */
import type { KeyCopyPlan, KeyCopyResult } from '../model/import-export.js';
import { counted } from '../model/quantities.js';
import { joinLines } from './layout.js';
import { printable } from './printable.js';
import type { Screen } from './screen.js';

/** `label` says whether it would or will. */
export function keyCopyPlanView(label: string, plan: KeyCopyPlan & { readonly keys?: number }): string {
  const keys = plan.keys === undefined ? 'keys' : counted(plan.keys, 'key');
  return joinLines(
    `${label} copy ${keys} from ${printable(plan.source)} to ${printable(plan.target)}, and compare them`,
    plan.equal === 0 ? undefined : `Equal there already: ${counted(plan.equal, 'key')}.`,
    replacedLine('To be replaced', plan),
  );
}

export function keyCopyView({ style }: Screen, result: KeyCopyResult): string {
  const [source, target] = [printable(result.source), printable(result.target)];
  return joinLines(
    `${style.green('done:')} copied and compared ${counted(result.keys, 'key')} from ${source} to ${target}`,
    replacedLine('Replaced', result),
  );
}

function replacedLine(label: string, { replaced, examples }: KeyCopyPlan): string | undefined {
  if (replaced === 0) return undefined;
  return `${label}: ${counted(replaced, 'key')} with other values, such as ${printable(examples.join(', '))}.`;
}
