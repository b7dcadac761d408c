/** Findings about the metadata, the lock and a cutover. */
import { isLoopback } from '../../model/address.js';
import { describeSlots } from '../../model/change.js';
import { isReopened, REOPENED, unfinishedCutover } from '../../model/cutover.js';
import type { Finding } from '../../model/finding.js';
import { factsOf, hasLiveEdit, hasLiveWriter } from '../../model/observation.js';
import type { Observation } from '../../model/observation.js';
import { servingGroup } from '../../model/routes.js';
import { command } from '../../model/shell.js';
import { formatSlots } from '../../model/slots.js';
import { findGroup, masterOf, UNASSIGNED } from '../../model/topology.js';
import type { Group } from '../../model/topology.js';
import { unreadableSlots } from '../route-drift.js';

export function corruptNodes({ recorded }: Observation): Finding[] {
  return recorded.corrupt.map(({ path, reason }) => ({
    code: 'corrupt-node',
    severity: 'problem',
    path,
    message: `${path} is corrupt: ${reason}`,
    hint: 'codis-admin config rebuild, which works it out from what runs; or, from a recent dump: codis-admin config restore FILE',
  }));
}

export function staleLock(seen: Observation): Finding[] {
  const { lock } = seen;
  if (lock === undefined || hasLiveWriter(seen)) return [];
  if (seen.holderStalled) {
    const message = `codis-admin on ${lock.hostname} (pid ${lock.pid}) holds the lock, and shows no sign of life`;
    const hint = 'let that process go on, or end it; then: codis-admin check --fix';
    return [{ code: 'lock-stale', severity: 'warning', message, hint }];
  }
  const message = {
    dashboard: `the dashboard at ${lock.adminAddress} holds the product's lock, and does not answer`,
    'codis-admin': `codis-admin on ${lock.hostname} (pid ${lock.pid}) died holding the lock; the next edit takes it over`,
    unknown: "the product's lock is held by a node that cannot be read",
  }[lock.kind];
  const severity = lock.kind === 'codis-admin' ? 'warning' : 'problem';
  return [{ code: 'lock-stale', severity, message, hint: 'codis-admin lock remove' }];
}

export function unservedSlots({ topology }: Observation): Finding[] {
  const unreadable = new Set(unreadableSlots(topology));
  const byGroup = new Map<number, number[]>();
  for (const slot of topology.slots.filter(({ id }) => !unreadable.has(id))) {
    const group = servingGroup(slot);
    if (masterOf(topology, group) === undefined) byGroup.set(group, [...(byGroup.get(group) ?? []), slot.id]);
  }
  return [...byGroup].map(([group, ids]): Finding => {
    const slots = formatSlots(ids);
    if (group === UNASSIGNED) {
      const message = `${describeSlots(ids)} ${ids.length === 1 ? 'is' : 'are'} unassigned`;
      const hint = command`slot-init --slots ${slots} --group GID`;
      return { code: 'slots-unassigned', severity: 'problem', slots, message, hint };
    }
    const exists = findGroup(topology, group) !== undefined;
    return {
      code: 'slots-orphaned',
      severity: 'problem',
      group,
      slots,
      message: `group ${group} serves ${describeSlots(ids)}, but ${exists ? 'has no server' : 'does not exist'}`,
      hint: (exists ? '' : `${command`group add ${group}`}, then: `) + command`server add ADDR --group ${group}`,
    };
  });
}

export function groupRecords(seen: Observation): Finding[] {
  return seen.recorded.groups.flatMap((group): Finding[] => {
    if (group.promoting.state !== undefined) return [unfinishedPromotion(seen, group)];
    if (!group.out_of_sync) return [];
    const { id } = group;
    const message = `group ${id} has changed since its routes were last pushed`;
    const [hint, fix] = [command`group resync ${id}`, { kind: 'resync-group', group: id } as const];
    return [{ code: 'group-out-of-sync', severity: 'warning', group: id, message, hint, fix }];
  });
}

function unfinishedPromotion(seen: Observation, { id, servers, promoting }: Group): Finding {
  // At `finished` the new master has already moved to the front.
  const server = servers[promoting.state === 'finished' ? 0 : (promoting.index ?? 0)]?.server ?? '';
  // A dashboard promotes within one request, and never resumes a failed promotion.
  const running = hasLiveEdit(seen);
  return {
    code: 'promotion-unfinished',
    severity: running ? 'warning' : 'problem',
    group: id,
    address: server,
    running,
    message: `the promotion of ${server} in group ${id} is ${running ? 'under way' : 'unfinished'}`,
    hint: command`server promote ${server}`,
    fix: factsOf(seen, server) && { kind: 'promote-server', group: id, server, force: false },
  };
}

/** Each host reads a loopback address as its own. */
export function loopbackAddresses({ recorded, lock }: Observation): Finding[] {
  const servers = recorded.groups.flatMap((group) => group.servers.map(({ server }) => server));
  const registered = [
    ...recorded.proxies.map(({ admin_addr }) => ({ role: 'proxy', address: admin_addr })),
    ...(lock?.kind === 'dashboard' ? [{ role: 'dashboard', address: lock.adminAddress }] : []),
  ];
  if (servers.every(isLoopback)) return [];
  return registered
    .filter(({ address }) => isLoopback(address))
    .map(({ role, address }) => ({
      code: 'loopback-address',
      severity: 'warning',
      address,
      message: `${role} ${address} registered a loopback address, which no other host can reach, while servers are remote`,
      hint:
        role === 'proxy'
          ? 'restart it with --host-admin=HOST:PORT, then: codis-admin proxy add HOST:PORT'
          : 'restart it with --host-admin=HOST:PORT, then: codis-admin check',
    }));
}

export function isObservedReopened({ recorded, proxies }: Observation): boolean {
  return isReopened(
    recorded,
    proxies.filter((proxy) => proxy.state === 'up'),
  );
}

/** For a product that has been cut over. Its old servers may be shut down at any time, and that is no problem. */
export function cutoverFindings(seen: Observation): Finding[] {
  const { recorded, servers } = seen;
  const { cutover } = recorded.journal;
  if (cutover === undefined) return [];
  if (isObservedReopened(seen)) return [{ code: 'cutover-unfinished', severity: 'problem', ...REOPENED }];
  const unfinished = unfinishedCutover(recorded);
  if (unfinished !== undefined) {
    const message =
      cutover.copy_back?.loss?.message ??
      `\`${unfinished}\` was cut short, so the proxies and the metadata may disagree, or the target is unchecked`;
    return [{ code: 'cutover-unfinished', severity: 'problem', message, hint: `codis-admin ${unfinished}` }];
  }
  const { target, switched_at, forward } = cutover;
  const routes = forward ? `its proxies forward to ${forward.address}` : 'its slots are offline';
  const finding: Finding = {
    code: 'cut-over',
    severity: 'warning',
    message: `the product was cut over to ${target} at ${switched_at}, and ${routes}`,
    hint: 'point the clients at the target; to come back with its data: codis-admin cutover undo',
  };
  const answer = forward && servers.get(forward.address);
  // A cluster-aware proxy may refuse INFO, which is an answer.
  if (forward === undefined || answer?.state !== 'unreachable' || answer.cause !== 'no-connection') return [finding];
  const { address, group } = forward;
  const hint = 'bring it back: the proxies send it every request';
  return [{ code: 'server-unreachable', severity: 'problem', group, address, message: answer.error, hint }, finding];
}
