/** Findings about unfinished moves, and about keys that are on the wrong group. */
import { describeCaller } from '../../model/audit.js';
import { describeMove, describeSlots } from '../../model/change.js';
import type { Finding, StrayKeys } from '../../model/finding.js';
import { groupByPair, slotsOfMoves, unfinishedMoves, unfinishedSlots } from '../../model/moves.js';
import { factsOf, hasLiveWriter } from '../../model/observation.js';
import type { Observation } from '../../model/observation.js';
import { counted, sum } from '../../model/quantities.js';
import { isSplit } from '../../model/routes.js';
import { CTRL_C, isLive, movesLeftBy } from '../../model/run.js';
import type { RunRecord } from '../../model/run.js';
import { command } from '../../model/shell.js';
import { formatSlots, sortedSlots } from '../../model/slots.js';
import { masterOf, slotOf, slotsOwnedBy } from '../../model/topology.js';
import type { Move } from '../../model/topology.js';
import { slotsInFlux } from '../route-drift.js';

export function moveFindings(seen: Observation): Finding[] {
  return unfinishedMoves(seen.recorded).map((move): Finding => {
    const about = { code: 'move-unfinished', slots: formatSlots(move.slots) } as const;
    const name = `the move of ${describeMove(move)}`;
    const run = runOf(seen, move);
    const runner = describeRunner(seen, move, run);
    if (runner !== undefined) {
      const message = `${name} is ${run?.state === 'paused' ? 'paused' : 'under way'}, run by ${runner}`;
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
export function leftoverCopies(seen: Observation): Finding[] {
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
    const isIdle = describeRunner(seen, move, runOf(seen, move)) === undefined;
    return isIdle && address !== undefined && factsOf(seen, address)?.flavour === 'codis' ? [{ address, move }] : [];
  });
}

/** A live run if there is one, and else the newest that left some of these slots unfinished. */
export function runOf({ runs, recorded }: Pick<Observation, 'runs' | 'recorded'>, move: Move): RunRecord | undefined {
  const slots = new Set(move.slots);
  const own = runs.filter((run) => slotsOfMoves(movesLeftBy(run, recorded)).some((slot) => slots.has(slot)));
  return own.find(isLive) ?? own[0];
}

function describeRunner(seen: Observation, { slots }: Move, run: RunRecord | undefined): string | undefined {
  if (run !== undefined && isLive(run)) return describeCaller(run);
  if (seen.lock?.kind === 'dashboard' && hasLiveWriter(seen)) {
    // A dashboard knows nothing of a copy.
    const isCopy = seen.recorded.journal.copies.some((copy) => copy.slots.some((slot) => slots.includes(slot)));
    return isCopy ? undefined : 'the dashboard';
  }
  // A run can end between our reads of the metadata and of the lock. A lock holder may also have no readable record.
  const justEnded = slots.some((slot) => seen.changing.has(slot));
  return justEnded || (run === undefined && hasLiveWriter(seen)) ? 'codis-admin' : undefined;
}

/** Keys on a group that does not own their slot. */
export function strayKeys(seen: Observation): Finding[] {
  if (!seen.deep) return [];
  const inFlux = slotsInFlux(seen);
  const started = unfinishedSlots(seen.topology).filter(({ state }) => state !== 'pending' && state !== 'preparing');
  return seen.topology.groups.flatMap(({ id: group, servers: [master] }): Finding[] => {
    const address = master?.server ?? '';
    const [facts, counts] = [factsOf(seen, address), seen.keyCounts.get(address)];
    if (facts === undefined || counts === undefined) return [];
    if (counts.state !== 'up') {
      const message = `the keys of ${address} (group ${group}) were not counted: ${counts.error}`;
      const [severity, hint] =
        facts.flavour === 'pika'
          ? (['warning', "look with Pika's own tools; codis-admin check does the rest"] as const)
          : (['problem', 'codis-admin check --deep --timeout 30s'] as const);
      return [{ code: 'keys-uncounted', severity, group, address, message, hint }];
    }
    const moving = started.filter(({ source, target }) => source === group || target === group);
    const allowed = new Set([...slotsOwnedBy(seen.topology, group), ...moving.map(({ slot }) => slot)]);
    const keys = [...counts.byDatabase].flatMap(([database, bySlot]) =>
      bySlot.flatMap((count, slot): StrayKeys[] =>
        count > 0 && !allowed.has(slot) && !inFlux.has(slot) ? [{ database, slot, count }] : [],
      ),
    );
    return keys.length === 0 ? [] : [strayFinding(group, address, keys)];
  });
}

function strayFinding(group: number, address: string, keys: readonly StrayKeys[]): Finding {
  const slots = sortedSlots(keys.map(({ slot }) => slot));
  const total = counted(sum(keys.map(({ count }) => count)), 'key');
  return {
    code: 'stray-keys',
    severity: 'problem',
    group,
    address,
    slots: formatSlots(slots),
    message: `${address} holds ${total} of ${describeSlots(slots)}, which group ${group} does not own`,
    hint: `${command`key strays --group ${group}`}; then --return gives them to their owners, or --drop deletes them`,
    keys,
  };
}
