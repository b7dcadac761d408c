/** Turns an observation into findings, for `status`, `check` and the watchdog. It is pure: it asks no server. */
import type { Change } from '../model/change.js';
import { problemsOf } from '../model/finding.js';
import type { Finding } from '../model/finding.js';
import { slotsOfMoves } from '../model/moves.js';
import { factsOf } from '../model/observation.js';
import type { Observation } from '../model/observation.js';
import { isLive } from '../model/run.js';
import { masterOf, slotsInvolving } from '../model/topology.js';
import { coordinatorFindings } from './findings/coordinator.js';
import {
  corruptNodes,
  cutoverFindings,
  groupRecords,
  isObservedReopened,
  loopbackAddresses,
  staleLock,
  unservedSlots,
} from './findings/metadata.js';
import { leftoverCopies, moveFindings, strayKeys } from './findings/moves.js';
import { jodisFindings, proxyFindings, tooFewProxies } from './findings/proxies.js';
import { sentinelFindings } from './findings/sentinels.js';
import { duplicateServers, serverFindings, unrecordedFailovers } from './findings/servers.js';
import { divergedSlots, slotsWithStaleMetadata } from './route-drift.js';

const CHECKS = [
  coordinatorFindings,
  corruptNodes,
  staleLock,
  unrecordedFailovers,
  serverFindings,
  duplicateServers,
  unservedSlots,
  proxyFindings,
  groupRecords,
  moveFindings,
  leftoverCopies,
  jodisFindings,
  sentinelFindings,
  strayKeys,
  loopbackAddresses,
  tooFewProxies,
];

const CHECKS_AFTER_CUTOVER = [
  coordinatorFindings,
  corruptNodes,
  staleLock,
  cutoverFindings,
  proxyFindings,
  jodisFindings,
];

/** Problems come before warnings. */
export function diagnose(seen: Observation): Finding[] {
  const checks = seen.recorded.journal.cutover === undefined ? CHECKS : CHECKS_AFTER_CUTOVER;
  const findings = withSafeFixes(
    seen,
    checks.flatMap((check) => check(seen)),
  );
  return [...problemsOf(findings), ...findings.filter(({ severity }) => severity === 'warning')];
}

/** Drops the fixes that other findings make unsafe, and marks those that are blocked for now. */
function withSafeFixes(seen: Observation, found: readonly Finding[]): Finding[] {
  // No fix may write over corrupt or stale metadata, or past someone else's lock.
  const forbidsFixes =
    problemsOf(found).some(({ code }) => code === 'corrupt-node' || code === 'lock-stale') ||
    slotsWithStaleMetadata(seen).size > 0;
  const diverged = new Set(divergedSlots(seen));
  return found.map((finding): Finding => {
    const { code, severity, message, hint, fix, ...subject } = finding;
    const plain = { code, severity, message, hint, ...subject };
    if (fix === undefined || forbidsFixes || finding.running || isUnsafe(seen, diverged, fix)) return plain;
    const blocked = whatBlocks(seen, fix);
    return { ...plain, fix, ...(blocked !== undefined && { blocked }) };
  });
}

/** Whether a fix, sound in itself, would push routes that another finding makes unsafe. */
function isUnsafe(seen: Observation, diverged: ReadonlySet<number>, fix: Change): boolean {
  const { cutover } = seen.recorded.journal;
  if (isObservedReopened(seen)) return true;
  // After a cutover a push can only close the old data. Every other fix is about the old servers.
  if (cutover !== undefined) return cutover.undone === true || !['resync-proxy', 'resync-group'].includes(fix.kind);
  switch (fix.kind) {
    case 'move-slots':
      return slotsOfMoves(fix.moves).some((slot) => diverged.has(slot));
    case 'adopt-master':
    case 'promote-server':
      return slotsInvolving(seen.topology, fix.group).some((slot) => diverged.has(slot));
    case 'resync-group':
      return mayBeTransferring(seen) || slotsInvolving(seen.topology, fix.group).some((slot) => diverged.has(slot));
    case 'resync-proxy':
      return mayBeTransferring(seen) && !hasLiveMove(seen);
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

/** A live move lends the lock to a repair, but only when it has no transfer in flight. */
export function hasLiveMove({ runs }: Observation): boolean {
  return runs.some((run) => run.kind === 'move' && isLive(run));
}

function whatBlocks(seen: Observation, fix: Change): string | undefined {
  if (seen.holderStalled) return "a stalled run holds the product's lock";
  if (fix.kind === 'resync-proxy' || fix.kind === 'sync-server') return undefined;
  const proxy = seen.proxies.find(({ state }) => state !== 'up')?.proxy;
  if (proxy !== undefined) return `proxy ${proxy.admin_addr} does not answer`;
  if (fix.kind !== 'move-slots') return undefined;
  if (hasLiveMove(seen)) return 'another move is running';
  const masterless = fix.moves
    .flatMap(({ source, target }) => [source, target])
    .find((group) => {
      const address = masterOf(seen.topology, group);
      const master = factsOf(seen, address);
      return address !== undefined && (master === undefined || master.loading || master.upstream !== undefined);
    });
  return masterless === undefined ? undefined : `group ${masterless} has no working master`;
}
