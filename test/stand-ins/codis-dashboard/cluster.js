/** The stand-in dashboard's calls to servers and proxies. */
import { createHash } from 'node:crypto';
import { once } from 'node:events';
import { request } from 'node:http';
import { json } from 'node:stream/consumers';
import { Connection, Failure } from '../resp.js';

export function xauth(...parts) {
  const seed = `Codis-XAuth${parts.map((part) => `-[${part}]`).join('')}`;
  return createHash('sha256').update(seed).digest('hex').slice(0, 32);
}

export async function callHttp(method, address, path, body) {
  const [response] = await once(request(`http://${address}${path}`, { method, agent: false }).end(body), 'response');
  const reply = await json(response);
  if (response.statusCode !== 200) throw new Error(reply.Cause);
  return reply;
}

export class Cluster {
  constructor(config, store) {
    this.config = config;
    this.store = store;
    this.semiAsync = config.migration_method === 'semi-async';
  }

  group(id) {
    const group = this.store.groups.get(Number(id));
    if (group === undefined) throw new Error(`group-[${id}] doesn't exist`);
    return group;
  }

  master(id) {
    return this.store.groups.get(id)?.servers[0]?.server;
  }

  slotsOf(id) {
    return this.store.slots.filter(({ group_id, action }) => group_id === id || action.target_id === id);
  }

  route({ id, group_id, action: { state, target_id } }) {
    const split = state === 'prepared' || state === 'migrating';
    const group = this.store.groups.get(split || state === 'finished' ? target_id : group_id);
    const atRest = (state ?? 'pending') === 'pending' && group?.servers.length > 1 && !group.promoting.state;
    const readers = atRest ? group.servers.filter((member) => member.replica_group).map(({ server }) => server) : [];
    return {
      id,
      locked: state === 'prepared' || group?.promoting.state === 'prepared',
      backend_addr: group?.servers[0]?.server,
      backend_addr_group_id: group?.id,
      ...(split && { migrate_from: this.master(group_id), migrate_from_group_id: group_id }),
      forward_method: Number(this.semiAsync),
      replica_groups: readers.length > 0 ? [readers] : undefined,
    };
  }

  callProxy({ admin_addr, token }, verb, body) {
    const key = xauth(this.config.product_name, this.config.product_auth, token);
    return callHttp('PUT', admin_addr, `/api/proxy/${verb}/${key}`, JSON.stringify(body)).catch(() => {
      throw new Error(`proxy-[${token}] ${verb} failed`);
    });
  }

  async push(slots, proxies = [...this.store.proxies.values()]) {
    const routes = slots.map((slot) => this.route(slot));
    const pushes = proxies.map((proxy) => this.callProxy(proxy, 'fillslots', routes));
    await Promise.allSettled(pushes);
    await Promise.all(pushes);
  }

  /** Runs commands on a connection of their own, and gives the last reply. */
  async callServer(address, ...commands) {
    const connection = new Connection(address, { timeoutMs: 30_000 });
    const login = this.config.product_auth ? [['AUTH', this.config.product_auth]] : [];
    try {
      let reply;
      for (const command of [...login, ...commands]) {
        reply = await connection.call(command);
        if (reply instanceof Failure) throw new Error(reply.text);
      }
      return reply;
    } finally {
      connection.close();
    }
  }

  async info(address) {
    const lines = (await this.callServer(address, ['INFO'])).matchAll(/^(\w+):(.*)$/gm);
    return Object.fromEntries([...lines].map(([, name, value]) => [name, value]));
  }

  setMaster(address, master) {
    const auth = ['CONFIG', 'SET', 'masterauth', this.config.product_auth];
    return this.callServer(address, auth, ['SLAVEOF', ...master.split(':')], ['CLIENT', 'KILL', 'TYPE', 'normal']);
  }
}
