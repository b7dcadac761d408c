/** Stands in for codis-dashboard on the filesystem coordinator: `main.js --config=FILE`. This file is its API. */
import { readFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { json } from 'node:stream/consumers';
import { parseArgs } from 'node:util';
import { parse } from 'smol-toml';
import { mutex } from '../mutex.js';
import { Cluster, xauth } from './cluster.js';
import { editsOf } from './edits.js';
import { Mover } from './mover.js';
import { Store } from './store.js';

const ERROR_STATUS = 800;

const config = parse(readFileSync(parseArgs({ strict: false }).values.config, 'utf8'));
const { product_name, admin_addr, migration_method, coordinator_name, coordinator_addr } = config;
const start_time = `${new Date().toISOString().replace('T', ' ').replace('Z', '')} +0000 UTC`;
const model = { token: xauth(product_name, admin_addr), start_time, admin_addr, product_name, pid: process.pid };
const store = new Store(config, model);
const cluster = new Cluster(config, store);
/** A push to a frozen proxy holds up everything else, reads included. */
const exclusive = mutex();
const mover = new Mover(cluster, exclusive);
const edits = editsOf(cluster, mover);

function stats() {
  const models = (records) => [...records.values()].sort((a, b) => a.id - b.id);
  return {
    slots: store.slots,
    group: { models: models(store.groups), stats: {} },
    proxy: { models: models(store.proxies), stats: {} },
    slot_action: mover.state,
    sentinels: { model: store.sentinels },
  };
}

function route(method, path, body) {
  if (path === '/api/topom/model') return model;
  if (path === '/topom/stats') return exclusive(stats);
  if (path === '/topom')
    return exclusive(() => ({
      config: { migration_method, coordinator_name, coordinator_addr },
      model,
      stats: stats(),
    }));
  if (path.startsWith('/api/topom/group/info/')) return cluster.info(path.split('/').at(-1));
  const [verb, rest] = path.replace('/api/topom/', '').split(`/${xauth(product_name)}`);
  if (verb === 'xping') return 'OK';
  if (verb === 'shutdown') {
    store.unlock();
    setTimeout(() => process.exit(0), 100);
    return 'OK';
  }
  if (verb === 'stats') return exclusive(stats);
  if (method !== 'PUT' || edits[verb] === undefined) throw new Error(`the stand-in has no ${method} ${verb}`);
  return exclusive(async () => (await edits[verb](rest.split('/').slice(1), body)) ?? 'OK');
}

const [host, port] = admin_addr.split(':');
createServer(async (request, response) => {
  const body = await json(request).catch(() => undefined);
  try {
    response.end(JSON.stringify(await route(request.method, decodeURIComponent(request.url), body)));
  } catch (error) {
    response.writeHead(ERROR_STATUS).end(JSON.stringify({ Cause: error.message }));
  }
}).listen(Number(port), host);

process.on('SIGTERM', () => {
  store.unlock();
  process.exit(0);
});
void mover.run();
