/** The PUT verbs that the new commands use, with the real dashboard's refusals. It knows nothing of sentinels. */
import { callHttp } from './cluster.js';

function refuseIf(condition, cause) {
  if (condition) throw new Error(cause);
}

export function editsOf(cluster, mover) {
  const { store } = cluster;
  const member = (group, address) => group.servers.find(({ server }) => server === address);
  const groupOf = (address) => [...store.groups.values()].find((group) => member(group, address));

  async function reinit(token) {
    const proxy = store.proxies.get(token);
    await cluster.push(store.slots, [proxy]);
    await cluster.callProxy(proxy, 'start');
  }

  return {
    'group/create'([id]) {
      refuseIf(store.groups.has(+id), `group-[${id}] already exists`);
      store.saveGroup({ id: +id, servers: [], promoting: {}, out_of_sync: false });
    },
    'group/remove'([id]) {
      refuseIf(cluster.group(id).servers.length > 0, `group-[${id}] isn't empty`);
      store.removeGroup(+id);
    },
    async 'group/resync'([id]) {
      await cluster.push(cluster.slotsOf(+id));
      store.saveGroup({ ...cluster.group(id), out_of_sync: false });
    },
    async 'group/add'([id, server, datacenter = '']) {
      await cluster.callServer(server, ['SLOTSINFO']);
      refuseIf(groupOf(server), `server-[${server}] already exists`);
      const group = cluster.group(id);
      store.saveGroup({
        ...group,
        servers: [...group.servers, { server, datacenter, action: {}, replica_group: false }],
      });
    },
    'group/del'([id, address]) {
      const group = cluster.group(id);
      const inUse = group.servers.length > 1 || cluster.slotsOf(+id).length > 0;
      refuseIf(cluster.master(+id) === address && inUse, `group-[${id}] can't remove master, still in use`);
      const servers = group.servers.filter(({ server }) => server !== address);
      store.saveGroup({ ...group, servers, out_of_sync: servers.length > 0 && member(group, address).replica_group });
    },
    'group/replica-groups'([id, address, value]) {
      member(cluster.group(id), address).replica_group = value !== '0';
      store.saveGroup({ ...cluster.group(id), out_of_sync: true });
    },
    async 'group/action/create'([address]) {
      const group = groupOf(address);
      const master = cluster.master(group.id);
      const state = await cluster.setMaster(address, master === address ? 'NO:ONE' : master).then(
        () => 'synced',
        () => 'synced_failed',
      );
      member(group, address).action = { state };
      store.saveGroup(group);
    },
    'group/action/remove'([address]) {
      member(groupOf(address), address).action = {};
      store.saveGroup(groupOf(address));
    },
    /** Like the real one, it does not wait for the replica, and leaves the other servers as they are. */
    async 'group/promote'([id, address]) {
      const group = cluster.group(id);
      const [master, ...replicas] = group.servers;
      refuseIf(master.server === address, `group-[${id}] can't promote master`);
      store.saveGroup({
        ...group,
        promoting: { index: group.servers.indexOf(member(group, address)), state: 'prepared' },
      });
      await cluster.push(cluster.slotsOf(+id));
      const order = [member(group, address), ...replicas.filter(({ server }) => server !== address), master];
      store.saveGroup({
        id: +id,
        servers: order.map((each) => ({ ...each, action: {} })),
        promoting: {},
        out_of_sync: false,
      });
      await cluster.setMaster(address, 'NO:ONE').catch(() => {});
      await cluster.push(cluster.slotsOf(+id));
    },

    async 'proxy/online'([address]) {
      const model = await callHttp('GET', address, '/api/proxy/model');
      const id = store.proxies.get(model.token)?.id ?? Math.max(0, ...[...store.proxies.values()].map((p) => p.id)) + 1;
      store.saveProxy({ id, ...model });
      await reinit(model.token);
    },
    'proxy/reinit': ([token]) => reinit(token),
    async 'proxy/remove'([token, force]) {
      await cluster
        .callProxy(store.proxies.get(token), 'shutdown')
        .catch(({ message }) => refuseIf(force === '0', message));
      store.removeProxy(token);
    },

    async 'slots/assign'([offline], records) {
      if (!offline) store.saveGroup({ ...cluster.group(records[0].group_id), out_of_sync: true });
      for (const { id, group_id } of records) store.saveSlot({ id, group_id, action: {} });
      await cluster.push(records.map(({ id }) => store.slots[id]));
    },
    'slots/action/create-range'([from, to, target]) {
      const slots = store.slots.slice(+from, +to + 1);
      for (const { id, group_id, action } of slots) {
        refuseIf(action.state, `slot-[${id}] action already exists`);
        refuseIf(group_id === +target, `slot-[${id}] already in group-[${target}]`);
      }
      let index = Math.max(...store.slots.map(({ action }) => action.index ?? 0));
      for (const slot of slots)
        store.saveSlot({ ...slot, action: { index: ++index, state: 'pending', target_id: +target } });
    },
    'slots/action/remove'([id]) {
      refuseIf(store.slots[id].action.state !== 'pending', `slot-[${id}] action isn't pending`);
      store.saveSlot({ ...store.slots[id], action: {} });
    },
    'slots/action/disabled': ([value]) => void (mover.state.disabled = value !== '0'),
    'slots/action/interval': ([value]) => void (mover.state.interval = +value),
  };
}
