/** Moves that have begun and not ended: who is at work on each, and whether anything may resume it. */
import { describeMove, describeSlots } from '../../model/change.js';
import type { Finding } from '../../model/finding.js';
import { movesLeftBy } from '../../model/move-status.js';
import { groupByPair, slotsOfMoves, unfinishedMoves, unfinishedSlots } from '../../model/moves.js';
import { factsOf, hasLiveWriter } from '../../model/observation.js';
import type { Observation } from '../../model/observation.js';
import { isSplit } from '../../model/routes.js';
import { CTRL_C, describeCaller, isLive } from '../../model/run.js';
import type { RunRecord } from '../../model/run.js';
import { formatSlots } from '../../model/slots.js';
import { masterOf, slotOf } from '../../model/topology.js';
import type { Move } from '../../model/topology.js';

export function moveFindings(seen: Observation): Finding[] {
  return unfinishedMoves(seen.recorded).map((move): Finding => {
    const about = { code: 'move-unfinished', slots: formatSlots(move.slots) } as const;
    const name = `the move of ${describeMove(move)}`;
    const run = runOf(seen, move);
    const mover = moverOf(seen, move, run);
    if (mover !== undefined) {
      const message = `${name} is ${run?.state === 'paused' ? 'paused' : 'under way'}, run by ${mover}`;
      return { ...about, severity: 'warning', running: true, message, hint: 'codis-admin move status --watch' };
    }
    if (run?.state === 'stopped') {
      const message = `${name} was stopped on purpose${run.heldBy ? ` by ${describeCaller(run.heldBy)}` : ''}`;
      const hint = 'codis-admin move resume, or: codis-admin slot-migrate --abort';
      // Ctrl-C says that the command was not wanted, and not that half a move is.
      const severity = run.heldBy?.reason === CTRL_C ? 'problem' : 'warning';
      return { ...about, severity, running: false, message, hint };
    }
    const [message, hint] = [`${name} is unfinished`, 'codis-admin slot-migrate --resume, or --abort'];
    return { ...about, severity: 'problem', running: false, message, hint, fix: { kind: 'move-slots', moves: [move] } };
  });
}

/** A killed run leaves its copies on the target. A dashboard would not replace those that clients have deleted since. */
export function leftCopies(seen: Observation): Finding[] {
  return idleCopies(seen).flatMap(({ address, move }): Finding[] => {
    const counts = seen.keyCounts.get(address);
    const databases = counts?.state === 'up' ? [...counts.byDatabase.values()] : [];
    const slots = move.slots.filter((slot) => databases.some((keys) => keys[slot] !== 0));
    if (slots.length === 0) return [];
    const holding = `${address} holds copies of ${describeSlots(slots)} from an unfinished move`;
    const message = `${holding}; if a dashboard moved those slots, deleted keys would come back`;
    const hint = 'codis-admin slot-migrate --resume, or --abort';
    return [
      {
        code: 'copies-left',
        severity: 'problem',
        group: move.target,
        address,
        slots: formatSlots(slots),
        message,
        hint,
      },
    ];
  });
}

/** The unswitched slots of copies to codis-servers that nobody is at work on, each with its target's master. */
export function idleCopies(seen: Observation): { address: string; move: Move }[] {
  const copying = unfinishedSlots(seen.recorded).filter(({ state }) => state === 'copying');
  return groupByPair(copying.filter(({ slot }) => !isSplit(slotOf(seen.recorded, slot)))).flatMap((move) => {
    const address = masterOf(seen.topology, move.target);
    const isIdle = moverOf(seen, move, runOf(seen, move)) === undefined;
    return isIdle && address !== undefined && factsOf(seen, address)?.flavour === 'codis' ? [{ address, move }] : [];
  });
}

/** A live run if there is one, and else the newest that left some of these slots unfinished. */
export function runOf({ runs, recorded }: Pick<Observation, 'runs' | 'recorded'>, move: Move): RunRecord | undefined {
  const slots = new Set(move.slots);
  const own = runs.filter((run) => slotsOfMoves(movesLeftBy(run, recorded)).some((slot) => slots.has(slot)));
  return own.find(isLive) ?? own[0];
}

function moverOf(seen: Observation, { slots }: Move, run: RunRecord | undefined): string | undefined {
  if (run !== undefined && isLive(run)) return describeCaller(run);
  if (seen.lock?.kind === 'dashboard' && hasLiveWriter(seen)) {
    // A dashboard knows nothing of a copy.
    const isCopy = seen.recorded.journal.copies.some((copy) => copy.slots.some((slot) => slots.includes(slot)));
    return isCopy ? undefined : 'the dashboard';
  }
  // A run can end between our reading of the metadata and of the lock, and release 1.0 keeps no record.
  const justEnded = slots.some((slot) => seen.changing.has(slot));
  return justEnded || (run === undefined && hasLiveWriter(seen)) ? 'codis-admin' : undefined;
}
