import type { ChangeOf } from '../../model/change.js';
import { hasCode, messageOf } from '../../model/errors.js';
import { shellWord } from '../../model/shell.js';
import { findServer, masterOf, requireMaster, slotsInvolving } from '../../model/topology.js';
import type { GroupServer } from '../../model/topology.js';
import { detachLeaver } from '../../replication/role.js';
import type { SyncOrder } from '../../replication/role.js';
import { forgetDeparted, onEachSentinel } from '../../replication/sentinels.js';
import type { WriteContext } from '../../routing/write-context.js';
import { storeChange } from './context.js';
import type { Steps } from './context.js';
import { editMember, finishSync, pushIfOwed, startSync, storeGroup, withMember } from './replicas.js';
import { markSentinelsBehind, updateSentinels } from './sentinel.js';

export const serverSteps: Steps<'add-server' | 'remove-server' | 'sync-server' | 'set-replica-reads'> = {
  async 'add-server'(context, change) {
    const { writer } = context;
    const { group, server: name, datacenter } = change;
    if (findServer(writer.topology, name) === undefined) await storeNewServer(context, change);
    const found = findServer(writer.topology, name);
    if (found === undefined) return;
    const { server, action } = found.member;
    await editMember(context, group, server, { datacenter });
    if (found.index === 0) await updateSentinels(context);
    else if (action.state === 'syncing') await sync(context, { group, server, mayErase: change.force }, change.wait);
  },

  async 'remove-server'(context, change) {
    const found = findServer(context.writer.topology, change.server);
    if (found?.index === 0) await markSentinelsBehind(context);
    else if (found !== undefined) await releaseReplica(context, change);
    await storeChange(context, change);
    if (context.writer.topology.sentinels.out_of_sync) await updateSentinels(context, change.force ? 'warn' : 'fail');
  },

  'sync-server': (context, { group, server, force, wait }) =>
    sync(context, { group, server, afresh: force, mayErase: force }, wait),

  async 'set-replica-reads'(context, { group, server, enabled }) {
    // The check has seen it in sync, though nobody may have waited for that.
    const synced = enabled && findServer(context.writer.topology, server)?.member.action.state === 'syncing';
    if (synced) await finishSync(context, group, server);
    await editMember(context, group, server, { replica_group: enabled });
  },
};

/** A replica is stored as `syncing` before it is touched, so that a rerun knows that its data may go. */
async function storeNewServer(context: WriteContext, change: ChangeOf<'add-server'>): Promise<void> {
  const { group: id, server, datacenter } = change;
  const isFirst = masterOf(context.writer.topology, id) === undefined;
  const action = isFirst ? {} : { state: change.detached ? 'synced_failed' : 'syncing' };
  const member: GroupServer = { server, datacenter, action, replica_group: false };
  const routesChange = isFirst && slotsInvolving(context.writer.topology, id).length > 0;
  if (isFirst) await markSentinelsBehind(context);
  await storeGroup(context, id, (group) => ({
    ...group,
    servers: [...group.servers, member],
    out_of_sync: group.out_of_sync || routesChange,
  }));
}

async function sync(context: WriteContext, order: SyncOrder, wait: boolean): Promise<void> {
  const { group, server } = order;
  await startSync(context, order);
  if (wait) await finishSync(context, group, server);
  else context.report.note(`${server} is syncing; to wait for it: codis-admin server sync ${shellWord(server)}`);
}

/** All of this comes before the server is forgotten, so that a rerun still finds it. */
async function releaseReplica(context: WriteContext, change: ChangeOf<'remove-server'>): Promise<void> {
  const { writer, report } = context;
  const { group: id, server, force } = change;
  await storeGroup(context, id, (group) => {
    // A master that is left alone takes its reads as a master.
    const leaving = group.servers.length === 2 ? group.servers.map((member) => member.server) : [server];
    return leaving.reduce((result, each) => withMember(result, each, { replica_group: false }), group);
  });
  await pushIfOwed(context, id).catch((error: unknown) => {
    if (!force || hasCode(error, 'coordinator-lost')) throw error;
    report.warn(`${messageOf(error)}; it may still read from ${server}, until codis-admin proxy resync`);
  });

  await writer.confirmLock();
  await detachLeaver(context, server, requireMaster(writer.topology, id));
  const { product } = writer.topology;
  const missed = await onEachSentinel(writer.topology, (address) => forgetDeparted(context, address, product, id));
  for (const { message } of missed) report.warn(`${message}; it may take ${server} back into group ${id}`);
}
