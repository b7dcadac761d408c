/** The state of the stand-in proxy, and what its admin API can do to it. */
import { createHash } from 'node:crypto';
import { hostname, type } from 'node:os';
import { mutex } from '../mutex.js';
import { advertise, jodisPath } from './jodis.js';
import { Router } from './router.js';
import { watchSentinels } from './sentinels.js';
import { Stats } from './stats.js';

const digest = (algorithm, text) => createHash(algorithm).update(text).digest('hex').slice(0, 32);

export class Proxy {
  online = false;
  closed = false;
  stats = new Stats();
  /** A push that waits for requests in flight holds up other pushes, and reads of the table and the stats. */
  exclusive = mutex();
  #sentinels = {};
  #stopWatching;
  #advertised;

  constructor(config) {
    const { product_name: product, product_auth: auth = '', admin_addr, proxy_addr } = config;
    // A restart keeps the token, since it follows from the addresses.
    const token = digest('md5', [product, proxy_addr, admin_addr].join());
    this.config = config;
    this.router = new Router(config);
    this.xauth = digest('sha256', `Codis-XAuth-[${product}]-[${auth}]-[${token}]`);
    this.model = {
      token,
      start_time: `${new Date().toISOString().replace('T', ' ').replace('Z', '')} +0000 UTC m=+${process.uptime()}`,
      admin_addr,
      proto_type: 'tcp4',
      proxy_addr,
      jodis_path: jodisPath(config, token),
      product_name: product,
      pid: process.pid,
      pwd: process.cwd(),
      sys: type(),
      hostname: hostname(),
      datacenter: config.proxy_datacenter ?? '',
    };
  }

  routes() {
    return this.router.slots.map((slot) => slot.route);
  }

  report(withCommands) {
    const switched = this.router.slots.some((slot) => slot.switched) || undefined;
    return {
      online: this.online,
      closed: this.closed,
      sentinels: { ...this.#sentinels, switched },
      ...this.stats.report(withCommands),
      backend: { primary_only: this.config.backend_primary_only ?? false },
    };
  }

  start() {
    this.online = true;
    if (this.model.jodis_path) this.#advertised ??= advertise(this.config.jodis_addr, this.model);
  }

  async fill(routes) {
    for (const route of routes) await this.router.fill(route);
  }

  watch(servers = this.#sentinels.servers ?? []) {
    this.#stopWatching?.();
    this.#sentinels = servers.length > 0 ? { servers } : {};
    const follow = (masters) => this.exclusive(() => this.#switchMasters(masters));
    this.#stopWatching = watchSentinels(servers, this.config.product_name, follow);
  }

  async #switchMasters(masters) {
    this.#sentinels.masters = Object.keys(masters).length > 0 ? masters : undefined;
    for (const route of this.routes()) {
      const backend_addr = masters[route.backend_addr_group_id] ?? route.backend_addr;
      const migrate_from = masters[route.migrate_from_group_id] ?? route.migrate_from;
      if (backend_addr === route.backend_addr && migrate_from === route.migrate_from) continue;
      await this.router.fill({ ...route, backend_addr, migrate_from }, { switched: true });
    }
  }

  async close() {
    Object.assign(this, { online: false, closed: true });
    await (
      await this.#advertised
    )?.();
  }
}
