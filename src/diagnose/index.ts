/** The one diagnosis behind `status`, `check` and `check --fix`. */
import type { Change } from '../model/change.js';
import { problemsOf } from '../model/finding.js';
import type { Finding } from '../model/finding.js';
import { slotsOfMoves } from '../model/moves.js';
import type { Observation } from '../model/observation.js';
import { slotsInvolving } from '../model/topology.js';
import { strayKeys } from './keys.js';
import { corruptNodes, groupRecords, loopbackAddresses, movesLeft, staleLock, unservedSlots } from './metadata.js';
import { jodisFindings, proxyFindings } from './proxies.js';
import { divergedSlots } from './routes.js';
import { sentinelFindings } from './sentinels.js';
import { duplicateServers, serverFindings, unrecordedFailovers } from './servers.js';

const EXAMINATIONS = [
  corruptNodes,
  staleLock,
  unrecordedFailovers,
  serverFindings,
  duplicateServers,
  unservedSlots,
  proxyFindings,
  groupRecords,
  movesLeft,
  jodisFindings,
  sentinelFindings,
  strayKeys,
  loopbackAddresses,
];

/** Problems come before warnings. */
export function diagnose(seen: Observation): Finding[] {
  const found = EXAMINATIONS.flatMap((examine) => examine(seen));
  // Nothing is written over half-read metadata, or past someone else's lock.
  const frozen = problemsOf(found).some(({ code }) => code === 'corrupt-node' || code === 'lock-stale');
  const diverged = new Set(divergedSlots(seen));
  const findings = found.map((finding): Finding => {
    const { code, severity, message, hint, fix, ...subject } = finding;
    const safe = fix !== undefined && !frozen && !isHazardous(seen, diverged, fix);
    return { code, severity, message, hint, ...subject, ...(safe && { fix }) };
  });
  return [...problemsOf(findings), ...findings.filter(({ severity }) => severity === 'warning')];
}

/** Whether a fix, sound in itself, would push routes that another finding makes unsafe. */
function isHazardous(seen: Observation, diverged: ReadonlySet<number>, fix: Change): boolean {
  switch (fix.kind) {
    case 'move-slots':
      return slotsOfMoves(fix.moves).some((slot) => diverged.has(slot));
    case 'adopt-master':
    case 'promote-server':
      return slotsInvolving(seen.topology, fix.group).some((slot) => diverged.has(slot));
    case 'resync-group':
      return mayBeTransferring(seen) || slotsInvolving(seen.topology, fix.group).some((slot) => diverged.has(slot));
    case 'resync-proxy':
      return mayBeTransferring(seen);
    default:
      return false;
  }
}

/** A resync routes split slots in sync, which must not meet an async transfer. Resuming the move ends that first. */
function mayBeTransferring({ via, topology, proxies }: Observation): boolean {
  const split = via === 'coordinator' ? topology.slots.filter(({ action }) => action.state === 'migrating') : [];
  return proxies.some(
    (proxy) =>
      proxy.state === 'up' &&
      split.some(({ id }) => proxy.routes[id]?.migrate_from !== undefined && proxy.routes[id].forward_method === 1),
  );
}
