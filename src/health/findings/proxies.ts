/** Findings about proxies that are down or route differently from the metadata, and about their Jodis entries. */
import { describeSlots } from '../../model/change.js';
import type { Change } from '../../model/change.js';
import type { Finding } from '../../model/finding.js';
import { hasLiveEdit } from '../../model/observation.js';
import type { Observation, ProxyFacts } from '../../model/observation.js';
import { command } from '../../model/shell.js';
import { formatSlots, SLOT_COUNT } from '../../model/slots.js';
import { divergedWrites, lockedSlotsOf, slotsInFlux, slotsWithStaleMetadata } from '../route-drift.js';
import type { SeenProxy } from '../route-drift.js';
import { unreachableFinding } from './unreachable.js';

export const STALE_METADATA_HINT =
  'codis-admin config rebuild; or, if the metadata is right and those keys may go out of view: codis-admin proxy resync --force';

export function proxyFindings(seen: Observation): Finding[] {
  return seen.proxies.flatMap((proxy): Finding[] => {
    const { admin_addr: address, token } = proxy.proxy;
    if (proxy.state !== 'up') {
      const ifDead = `start it, then: ${command`proxy add ${address}`}; if it is gone for good: ${command`proxy remove ${address} --force`}`;
      const hint = proxy.cause === 'busy' ? 'see to the server that does not answer, then: codis-admin check' : ifDead;
      return [unreachableFinding(proxy, { code: 'proxy-unreachable', address, hint })];
    }
    if (proxy.routes.length !== SLOT_COUNT) {
      const message = `proxy ${address} has ${proxy.routes.length} slots, and only ${SLOT_COUNT} are supported`;
      const hint = 'use the tools of its own build, or: codis-admin proxy remove ADDR';
      return [{ code: 'unsupported-slot-count', severity: 'problem', address, message, hint }];
    }
    const fix: Change = { kind: 'resync-proxy', address, token };
    if (proxy.online) return tableFindings(seen, proxy, fix);
    const [message, hint] = [`proxy ${address} is offline`, command`proxy add ${address}`];
    return [{ code: 'proxy-offline', severity: 'problem', address, message, hint, fix }];
  });
}

export function tooFewProxies({ recorded: { proxies, corrupt } }: Observation): Finding[] {
  if (proxies.length > 1 || corrupt.some(({ path }) => path.includes('/proxy/'))) return [];
  const [only] = proxies;
  const [code, message] = only
    ? (['single-proxy', `proxy ${only.admin_addr} is the only one, so every client depends on it`] as const)
    : (['no-proxy', 'no proxy is registered, so no client is served'] as const);
  const hint = `start ${only ? 'another' : 'one'}, then: codis-admin proxy add ADDR`;
  return [{ code, severity: 'warning', message, hint }];
}

function tableFindings(seen: Observation, proxy: SeenProxy & ProxyFacts, resync: Change): Finding[] {
  const address = proxy.proxy.admin_addr;
  const diverged = divergedWrites(seen, proxy);
  const explained = new Set([...slotsInFlux(seen), ...[...diverged.values()].flat()]);
  const locked = lockedSlotsOf(proxy.routes).filter((slot) => !explained.has(slot));
  const stale = proxy.stale.filter((slot) => !explained.has(slot) && !proxy.routes[slot]?.locked);
  const findings = [...diverged].map(([server, slots]) => divergence(seen, address, server, slots));
  const remedy =
    diverged.size === 0
      ? { hint: command`proxy resync ${address}`, fix: resync }
      : { hint: `see first to the slots that it writes elsewhere; then: ${command`proxy resync ${address}`}` };
  // An edit such as `slot-init` locks slots for a moment, with no trace in the metadata.
  const running = hasLiveEdit(seen);
  if (locked.length > 0) {
    const effect = running ? 'for the command that is running' : 'which stalls clients';
    const message = `proxy ${address} holds ${describeSlots(locked)} locked, ${effect}`;
    const [severity, slots] = [running ? 'warning' : 'problem', formatSlots(locked)] as const;
    findings.push({ code: 'proxy-locked', severity, address, slots, running, message, ...remedy });
  }
  if (stale.length > 0) {
    const message = `proxy ${address} routes ${describeSlots(stale)} otherwise than the metadata says`;
    findings.push({ code: 'proxy-stale', severity: 'problem', address, slots: formatSlots(stale), message, ...remedy });
  }
  return findings;
}

function divergence(seen: Observation, address: string, server: string, slots: readonly number[]): Finding {
  const about = { severity: 'problem', address, slots: formatSlots(slots) } as const;
  const writes = `proxy ${address} writes ${describeSlots(slots)} to ${server}, against the metadata`;
  const counts = seen.keyCounts.get(server);
  if (counts === undefined) return { code: 'proxy-stale', ...about, message: writes, hint: 'codis-admin check' };
  const keys = counts.state === 'up' ? 'which holds keys of them' : `whose keys cannot be counted: ${counts.error}`;
  const stale = slotsWithStaleMetadata(seen);
  if (slots.some((slot) => stale.has(slot))) {
    const message = `${writes}, ${keys}; no proxy disagrees, so the metadata may be stale, as after a restored dump`;
    return { code: 'proxy-diverged', ...about, message, hint: STALE_METADATA_HINT };
  }
  const hint = `${command`proxy resync ${address}`}, which hides those keys; then: codis-admin key strays --return`;
  return { code: 'proxy-diverged', ...about, message: `${writes}, ${keys}`, hint };
}

export function jodisFindings({ jodis, proxies, recorded }: Observation): Finding[] {
  if (jodis === undefined) return [];
  const unregistered = jodis
    .filter(({ token }) => !proxies.some(({ proxy }) => proxy.token === token))
    .filter(({ token }) => !recorded.corrupt.some(({ path }) => path.endsWith(`/proxy-${token}`)))
    .map(({ adminAddress: address, proxyAddress }): Finding => ({
      code: 'proxy-unregistered',
      severity: 'problem',
      address,
      message: `Jodis advertises proxy ${proxyAddress || 'of unknown address'}, which is not registered and gets no routes`,
      hint: `stop it, or: ${command`proxy add ${address || 'ADMIN_ADDR'}`}`,
    }));
  const mismatches = proxies.flatMap((seen): Finding[] => {
    const { token, admin_addr: address, jodis_path } = seen.proxy;
    const advertised = jodis.some((entry) => entry.token === token);
    const serving = seen.state === 'up' && seen.online;
    if (seen.state === 'wrong-password' || advertised === serving || !(advertised || jodis_path)) return [];
    const message = advertised
      ? `Jodis still advertises proxy ${address}, which does not serve`
      : `proxy ${address} is online, but Jodis does not advertise it in this coordinator`;
    const hint = `see to its jodis_addr and restart it, then: ${command`proxy add ${address}`}`;
    return [{ code: 'jodis-mismatch', severity: 'warning', address, message, hint }];
  });
  return [...unregistered, ...mismatches];
}
