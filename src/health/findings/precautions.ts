/** Risks that are not faults yet. `check` warns of them, and `status` does not. */
import type { Finding } from '../../model/finding.js';
import { TRASH_PREFIX } from '../../model/keys.js';
import { factsOf } from '../../model/observation.js';
import type { Observation, ServerFacts, StoredKey } from '../../model/observation.js';
import { counted } from '../../model/quantities.js';
import { isSplit } from '../../model/routes.js';
import { isLive } from '../../model/run.js';
import { command } from '../../model/shell.js';
import { slotOfKey } from '../../model/slots.js';
import { slotOf, slotsOwnedBy } from '../../model/topology.js';
import type { Group } from '../../model/topology.js';
import { differingSettings } from './settings.js';

type Precaution = Pick<Finding, 'code' | 'message' | 'hint' | 'address'>;

export function precautions(seen: Observation): Finding[] {
  if (seen.recorded.journal.cutover !== undefined) return [];
  const risks = seen.topology.groups.flatMap((group) => {
    const ofServers = group.servers.flatMap(({ server }) => serverPrecautions(group, server, factsOf(seen, server)));
    return [...noReplica(seen, group), ...ofServers, ...leftTrash(seen, group)].map(
      ({ code, message, hint, ...subject }): Finding => ({
        ...{ code, severity: 'warning', message, hint, group: group.id },
        ...subject,
      }),
    );
  });
  return [...risks, ...differingSettings(seen)];
}

function noReplica({ topology }: Observation, { id, servers }: Group): Precaution[] {
  if (servers.length !== 1 || slotsOwnedBy(topology, id).length === 0) return [];
  const message = `group ${id} has no replica, so nothing can take its master's place`;
  return [{ code: 'no-replica', message, hint: command`server add ADDR --group ${id}` }];
}

/** What a killed `key delete` has left on a master, but for any key that a server may be sending. */
export function trashOf({ keyCounts, runs, topology }: Observation, address: string): StoredKey[] {
  const counts = keyCounts.get(address);
  if (counts?.state !== 'up' || topology.journal.cutover !== undefined) return [];
  if (runs.some((run) => run.kind === 'key-delete' && isLive(run))) return [];
  return (counts.trash ?? []).filter(({ key }) => !isSplit(slotOf(topology, slotOfKey(key))));
}

function leftTrash(seen: Observation, { id, servers }: Group): Precaution[] {
  const address = servers[0]?.server ?? '';
  const { length } = trashOf(seen, address);
  if (length === 0) return [];
  const message = `${address}, the master of group ${id}, holds ${counted(length, 'big key')} that a key delete has not freed (${TRASH_PREFIX}*)`;
  return [{ code: 'trash-keys', message, hint: 'codis-admin check --deep --fix', address }];
}

function serverPrecautions({ id, servers }: Group, address: string, facts: ServerFacts | undefined): Precaution[] {
  if (facts === undefined) return [];
  const { config, evictedKeys, failedSave, leftSettings = [] } = facts;
  const isMaster = address === servers[0]?.server;
  const name = `${address}, ${isMaster ? 'the master' : 'a replica'} of group ${id},`;
  const found: Precaution[] = [];
  if (isMaster && servers.length > 1 && config?.persists === false) {
    found.push({
      code: 'no-persistence',
      message: `${name} has replicas and no persistence: if it restarts, it comes back empty or old, and they copy that`,
      hint: 'give it appendonly yes; until then, let nothing restart it before a replica is promoted',
    });
  }
  if (evictedKeys > 0) {
    found.push({
      code: 'keys-evicted',
      message: `${name} has evicted ${counted(evictedKeys, 'key')} for want of memory`,
      hint: 'raise its maxmemory, or: codis-admin rebalance --by memory; CONFIG RESETSTAT on it clears the count',
    });
  }
  if (failedSave !== undefined) {
    found.push({
      code: 'save-failed',
      message: `${name} failed to save its ${failedSave}, so a restart would lose data, and it may refuse writes`,
      hint: `read its log and see to its disk, then send it ${failedSave === 'snapshot' ? 'BGSAVE' : 'BGREWRITEAOF'}`,
    });
  }
  if (leftSettings.length > 0) {
    found.push({
      code: 'settings-changed',
      message: `${name} still has the ${leftSettings.join(', ')} that a move or cutover gave it`,
      hint: 'codis-admin check --fix',
    });
  }
  return found.map((each) => ({ ...each, address }));
}
