/** A reading, as the page needs it. */
import { quorumLossOf } from '../../health/diagnose/coordinator.js';
import type { CodisError } from '../../model/errors.js';
import type { HistoryEntry } from '../../model/history.js';
import { unfinishedSlots } from '../../model/moves.js';
import type { KeyHome, PageCluster, PageFinding, SlotKeys, SlotRange } from '../../model/page.js';
import { isSplit, servingGroup } from '../../model/routes.js';
import type { Settings } from '../../model/settings.js';
import { parseSlots, slotOfKey } from '../../model/slots.js';
import { masterOf, slotOf, UNASSIGNED } from '../../model/topology.js';
import type { Topology } from '../../model/topology.js';
import type { Reading } from '../reading.js';
import { nextMoveCommand, splitHint } from './hints.js';

const HISTORY_ON_PAGE = 30;

export function pageCluster(
  reading: Reading,
  slotKeys: SlotKeys,
  history: readonly HistoryEntry[],
  settings: Settings,
): PageCluster {
  const { findings, ...status } = reading.status;
  return {
    status,
    // What a live process is at work on is shown as that work, and not as a fault.
    findings: findings
      .filter(({ running }) => !running)
      .map(({ severity, message, hint }) => ({ severity, message, hint: splitHint(hint, settings) })),
    ranges: slotRanges(reading),
    slotKeys,
    moveCommand: nextMoveCommand(status.move, settings),
    history: history.slice(0, HISTORY_ON_PAGE),
    olderHistory: { count: history.slice(HISTORY_ON_PAGE).length, hint: splitHint('codis-admin history', settings) },
  };
}

export function failureFinding(failure: CodisError, settings: Settings): PageFinding {
  const { message, hint = '' } = quorumLossOf(failure)?.findings[0] ?? failure;
  // The page has no command to run again: it goes on trying by itself.
  return {
    severity: 'problem',
    message,
    hint: splitHint(hint.replace(/,? then run the command again$/, ''), settings),
  };
}

export function homeOf(topology: Topology, key: Buffer): KeyHome {
  const slot = slotOf(topology, slotOfKey(key));
  const groups = isSplit(slot) ? [slot.group_id, servingGroup(slot)] : [servingGroup(slot)];
  return {
    slot: slot.id,
    places: groups
      .filter((group) => group !== UNASSIGNED)
      .map((group) => ({ group, server: masterOf(topology, group) ?? null })),
    target: unfinishedSlots(topology).find((each) => each.slot === slot.id)?.target ?? null,
  };
}

function slotRanges({ seen: { topology }, status }: Reading): SlotRange[] {
  const stalls = status.findings.filter(({ code, running }) => code === 'proxy-locked' && !running);
  const locked = new Set(stalls.flatMap(({ slots }) => (slots ? parseSlots(slots) : [])));
  // The target of a cutover may well refuse the questions that an observation asks.
  const down = new Set(
    status.groups.filter(({ master }) => !status.cutover && master?.condition !== 'ok').map(({ id }) => id),
  );
  // A slot that has switched is on its target, though its source has yet to be cleaned.
  const targets = new Map(unfinishedSlots(topology).map(({ slot, target }) => [slot, target]));
  const ranges: SlotRange[] = [];
  for (const slot of topology.slots) {
    const owner = isSplit(slot) ? slot.group_id : servingGroup(slot);
    const group = owner === UNASSIGNED ? null : owner;
    const target = targets.get(slot.id) === owner ? null : (targets.get(slot.id) ?? null);
    const trouble = down.has(owner) ? 'down' : locked.has(slot.id) ? 'locked' : null;
    const last = ranges.at(-1);
    if (last?.group === group && last.target === target && last.trouble === trouble)
      ranges[ranges.length - 1] = { ...last, to: slot.id };
    else ranges.push({ from: slot.id, to: slot.id, group, target, trouble });
  }
  return ranges;
}
