/** Carries out a checked plan, change by change. */
import { movesSlots } from '../model/change.js';
import type { Change } from '../model/change.js';
import { CodisError } from '../model/errors.js';
import { groupByPair, slotsOfMoves, unfinishedSlots } from '../model/moves.js';
import { addTotals } from '../model/progress.js';
import type { MoveTotals } from '../model/progress.js';
import { counted } from '../model/quantities.js';
import type { Backend, Editor } from '../product/backend.js';
import { existing } from '../product/cluster.js';
import type { Cluster } from '../product/cluster.js';
import { Meter } from '../run/meter.js';
import type { Run } from '../run/run.js';
import { checkChange } from './checks/index.js';

export interface Workplace {
  readonly cluster: Cluster;
  readonly backend: Backend;
  readonly editor: Editor;
  /** Only a plan that moves slots has one. */
  readonly run: Run | undefined;
}

export async function carryOutAll(place: Workplace, changes: readonly Change[]): Promise<MoveTotals | undefined> {
  const { cluster, editor, run } = place;
  const { meter, signal } = run ?? { meter: new Meter(cluster.report), signal: cluster.signal };
  const pacing = run?.steering.pacing ?? {};
  const writesBefore = editor.writes;
  let moved: MoveTotals | undefined;
  for (const [done, change] of changes.entries()) {
    let hasBegun = false;
    try {
      await meter.checkpoint(signal);
      // Some checks of a move cannot be made until the changes before it are real.
      if (editor.hasLent || (done > 0 && change.kind === 'move-slots')) await checkNow(place, change);
      if (moved !== undefined && movesSlots(change)) meter.restarted();
      hasBegun = true;
      const checkAgain = (): Promise<void> => checkRest(place, change);
      const totals = await meter.beforeOtherMoves(changes.slice(done + 1).filter(movesSlots).length, () =>
        editor.carryOut(change, { meter, pacing, signal, checkAgain }),
      );
      if (totals) moved = addTotals(moved, totals);
    } catch (error) {
      if (done > 0) {
        throw afterChanges(error, `${done} of ${counted(changes.length, 'change')} ${done === 1 ? 'is' : 'are'} done`);
      }
      // A move may carry keys before it writes any metadata.
      throw editor.writes > writesBefore || (hasBegun && movesSlots(change)) ? afterChanges(error) : error;
    }
  }
  return moved;
}

/** Exits 2, 3 and 4 promise that nothing has changed. So once something has, a refusal is a failure. */
export function afterChanges(error: unknown, whatIsDone?: string): unknown {
  if (!(error instanceof CodisError)) return error;
  const kind = error.kind === 'interrupted' ? error.kind : 'failed';
  const message = whatIsDone === undefined ? error.message : `${error.message}; ${whatIsDone}`;
  return new CodisError(kind, error.code, message, { hint: error.hint ?? 'run the command again', cause: error });
}

async function checkNow({ cluster, backend, editor, run }: Workplace, change: Change): Promise<void> {
  const topology = existing(await editor.read(), backend.product);
  const pacing = run?.steering.pacing ?? {};
  await checkChange({ cluster, via: backend.via, pacing, actual: topology, topology }, change);
}

/** Checks what is left of a change that has begun, as a resume would. */
async function checkRest(place: Workplace, change: Change): Promise<void> {
  if (!movesSlots(change)) return checkNow(place, change);
  const slots = new Set(slotsOfMoves(change.moves));
  const topology = existing(await place.editor.read(), place.backend.product);
  const moves = groupByPair(unfinishedSlots(topology).filter(({ slot }) => slots.has(slot)));
  if (moves.length > 0) await checkNow(place, { ...change, moves });
}
