/** Reads and writes nodes behind the store's back, as a dashboard or an operator would. */
import { once } from 'node:events';
import * as fs from 'node:fs';
import { dirname, join } from 'node:path';
import zookeeper from 'node-zookeeper-client';
import type { CoordinatorSettings } from '../../src/model/settings.js';
import { openStore } from '../../src/zk-store/index.js';
import { httpCall, onCleanup } from '../support/index.js';

export interface Raw {
  get(path: string): Promise<string | undefined>;
  put(path: string, text: string): Promise<void>;
  remove(path: string): Promise<void>;
}

export const DASHBOARD_LOCK = `{
    "token": "93fd3f931c8faae9c689fb03c8480a01",
    "start_time": "2024-05-01 17:15:57.427597999 +0800 CST m=+0.010348718",
    "admin_addr": "127.0.0.1:21080",
    "product_name": "demo",
    "pid": 8880,
    "pwd": "/opt/codis",
    "sys": "Linux"
}`;

export function storeOn(coordinator: CoordinatorSettings, timeoutMs = 30_000) {
  const store = openStore(coordinator, timeoutMs);
  onCleanup(() => store.close());
  return store;
}

/** `call('getACL', path)` resolves to the first result, or to undefined if there is no such node. */
export async function zooKeeperCaller(address: string, auth?: string) {
  const client = zookeeper.createClient(address);
  if (auth !== undefined) client.addAuthInfo('digest', Buffer.from(auth));
  client.connect();
  await once(client, 'connected');
  onCleanup(() => client.close());
  return (method: string, ...args: unknown[]) =>
    new Promise<any>((resolve, reject) =>
      (client as any)[method](...args, (error: any, value: unknown) =>
        error && error.code !== zookeeper.Exception.NO_NODE ? reject(error) : resolve(value),
      ),
    );
}

export async function rawAccess({ kind, address }: CoordinatorSettings): Promise<Raw> {
  if (kind === 'zookeeper') {
    const call = await zooKeeperCaller(address);
    return {
      get: async (path) => ((await call('exists', path)) ? String((await call('getData', path)) ?? '') : undefined),
      async put(path, text) {
        await call('mkdirp', dirname(path));
        await call((await call('exists', path)) ? 'setData' : 'create', path, Buffer.from(text));
      },
      remove: (path) => call('remove', path),
    };
  }
  if (kind === 'etcd') {
    return {
      async get(path) {
        const { node } = (await httpCall('GET', address, `/v2/keys${path}`)).json;
        return node && (node.value ?? '');
      },
      put: async (path, text) =>
        void (await httpCall('PUT', address, `/v2/keys${path}?value=${encodeURIComponent(text)}`)),
      remove: async (path) => void (await httpCall('DELETE', address, `/v2/keys${path}`)),
    };
  }
  const fileOf = (path: string) => join(address, 'data', path);
  return {
    async get(path) {
      const stat = fs.statSync(fileOf(path), { throwIfNoEntry: false });
      return stat && (stat.isDirectory() ? '' : fs.readFileSync(fileOf(path), 'utf8'));
    },
    async put(path, text) {
      fs.mkdirSync(dirname(fileOf(path)), { recursive: true });
      fs.writeFileSync(fileOf(path), text);
    },
    remove: async (path) => fs.rmSync(fileOf(path)),
  };
}
