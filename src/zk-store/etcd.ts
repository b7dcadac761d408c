/** etcd as a store client. A lock is a key whose TTL its owner keeps refreshing. */
import { posix } from 'node:path';
import pLimit from 'p-limit';
import * as v from 'valibot';
import { httpRequest } from '../clients/http.js';
import type { HttpResponse } from '../clients/http.js';
import { formatAddress } from '../model/address.js';
import type { Address } from '../model/address.js';
import { failed, messageOf } from '../model/errors.js';
import type { CodisError } from '../model/errors.js';
import { accessDenied, coordinatorLost, LOCK_LIFETIME_MS, lockLost, metadataChanged } from './client.js';
import type { Client, HeldLock, StoredNode, Write } from './client.js';

const LOCK_TTL = String(LOCK_LIFETIME_MS / 1000);
const REFRESH_INTERVAL_MS = LOCK_LIFETIME_MS / 5;
/** Few, since etcd hashes the password anew for each request, and a long queue there would miss its deadline. */
const WRITES_IN_FLIGHT = 8;

export function openEtcd(options: EtcdOptions): Client {
  const request = etcdRequester(options);
  /** The timer that refreshes each lock, by the lock's contents. */
  const refreshers = new Map<string, NodeJS.Timeout>();

  function stopRefreshing(value: string): void {
    clearInterval(refreshers.get(value));
    refreshers.delete(value);
  }

  async function apply({ path, data, expected }: Write): Promise<StoredNode | undefined> {
    const condition: Record<string, string> = expected ? { prevIndex: `${expected.version}` } : { prevExist: 'false' };
    const node = await (data === undefined
      ? request('DELETE', path, condition)
      : request('PUT', path, { ...condition, value: data.toString() }));
    if (node === undefined) throw metadataChanged(path);
    return data && { data, version: node.modifiedIndex };
  }

  async function applyAll(writes: readonly Write[], written: Map<string, StoredNode>): Promise<void> {
    const failures: unknown[] = [];
    // Every request ends before a failure is reported, so that none lands after the caller has read again.
    await pLimit(WRITES_IN_FLIGHT).map(writes, async (write) => {
      if (failures.length > 0) return;
      const node = await apply(write).catch((error: unknown) => void failures.push(error));
      if (node !== undefined) written.set(write.path, node);
    });
    if (failures.length > 0) throw failures[0];
  }

  async function createLock(path: string, data: Buffer): Promise<HeldLock | undefined> {
    const value = data.toString();
    if ((await request('PUT', path, { value, ttl: LOCK_TTL, prevExist: 'false' })) === undefined) return undefined;
    async function confirm(): Promise<void> {
      if ((await request('PUT', path, { value, ttl: LOCK_TTL, prevValue: value })) !== undefined) return;
      stopRefreshing(value);
      throw lockLost(path);
    }
    async function commit(stages: readonly (readonly Write[])[]): Promise<Map<string, StoredNode>> {
      const written = new Map<string, StoredNode>();
      for (const stage of stages) {
        await confirm();
        await applyAll(stage, written);
      }
      return written;
    }
    // A refresh that fails shows in the next `confirm`.
    refreshers.set(value, setInterval(() => void confirm().catch(() => {}), REFRESH_INTERVAL_MS).unref());
    return { confirm, commit };
  }

  async function removeLock(path: string, data: Buffer): Promise<boolean> {
    const value = data.toString();
    stopRefreshing(value);
    // Delete by value where possible, since each refresh changes the index. etcd takes no empty value as a condition.
    if (value !== '') return (await request('DELETE', path, { prevValue: value })) !== undefined;
    const node = await request('GET', path);
    if (node?.value !== '') return false;
    return (await request('DELETE', path, { prevIndex: `${node.modifiedIndex}` })) !== undefined;
  }

  return {
    ended: false,
    locksLapse: true,
    hasTransactions: false,
    needsFencing: true,
    list: async (path) => (await request('GET', path))?.nodes.map(({ key }) => posix.basename(key)),
    async read(path) {
      const node = await request('GET', path);
      return node && toStoredNode(node);
    },
    async readChildren(path) {
      const children = (await request('GET', path))?.nodes ?? [];
      return new Map(children.map((child) => [posix.basename(child.key), toStoredNode(child)]));
    },
    put: async (path, data) => void (await request('PUT', path, { value: data.toString() })),
    createLock,
    removeLock,
    removeTree: async (path) => void (await request('DELETE', path, { recursive: 'true' })),
    removeEmptyDirectory: async (path) => void (await request('DELETE', path, { dir: 'true' })),
    close: () => Promise.resolve([...refreshers.keys()].forEach(stopRefreshing)),
  };
}

function toStoredNode({ value, modifiedIndex }: Omit<EtcdNode, 'nodes'>): StoredNode {
  return { data: Buffer.from(value), version: modifiedIndex };
}

export interface EtcdOptions {
  readonly hosts: readonly Address[];
  readonly auth: string | undefined;
  readonly timeoutMs: number;
}

const Leaf = v.object({ key: v.string(), value: v.optional(v.string(), ''), modifiedIndex: v.number() });
const Node = v.object({ ...Leaf.entries, nodes: v.optional(v.array(Leaf), []) });
const Reply = v.pipe(
  v.string(),
  v.parseJson(),
  v.union([v.object({ node: Node }), v.object({ errorCode: v.number(), message: v.string() })]),
);

type EtcdNode = v.InferOutput<typeof Node>;

/** Resolves to undefined when the key is missing or a condition of the request does not hold. */
export type EtcdRequest = (
  method: 'GET' | 'PUT' | 'DELETE',
  path: string,
  parameters?: Readonly<Record<string, string>>,
) => Promise<EtcdNode | undefined>;

/** No such key, comparison failed, not a file, not a directory, key exists, directory not empty. */
const UNMET_CONDITIONS = [100, 101, 102, 104, 105, 108];

/** Sends requests to etcd's v2 keys API, the one that Codis uses. */
export function etcdRequester({ hosts, auth, timeoutMs }: EtcdOptions): EtcdRequest {
  const addresses = hosts.map(formatAddress);
  const headers = {
    'Content-Type': 'application/x-www-form-urlencoded',
    ...(auth !== undefined && { Authorization: `Basic ${Buffer.from(auth).toString('base64')}` }),
  };
  let preferred = 0;

  return async (method, path, parameters = {}) => {
    const form = new URLSearchParams(method === 'GET' ? { quorum: 'true' } : parameters).toString();
    const url = `/v2/keys${path.split('/').map(encodeURIComponent).join('/')}`;
    const request = method === 'PUT' ? { path: url, body: form } : { path: `${url}?${form}` };
    const causes: string[] = [];
    const first = preferred;
    // A write that got no reply may have been applied, so only reads move on to the next host.
    for (let offset = 0; offset < (method === 'GET' ? addresses.length : 1); offset++) {
      const index = (first + offset) % addresses.length;
      const address = addresses[index] ?? '';
      const response = await httpRequest({ address, method, headers, timeoutMs, ...request }).catch(messageOf);
      if (typeof response !== 'string' && response.status < 500) {
        preferred = index;
        if (response.status === 401) throw accessDenied('etcd', path, auth !== undefined);
        return interpret(response, address, path);
      }
      causes.push(`at ${address}: ${typeof response === 'string' ? response : `status ${response.status}`}`);
      preferred = (index + 1) % addresses.length;
    }
    throw coordinatorLost('cannot reach etcd', causes.join('; '));
  };
}

function interpret({ status, body }: HttpResponse, address: string, path: string): EtcdNode | undefined {
  const { success, output } = v.safeParse(Reply, body);
  if (!success)
    throw refusal(`${address} does not serve etcd's v2 API (status ${status})`, 'start etcd with --enable-v2');
  if ('node' in output) return output.node;
  if (UNMET_CONDITIONS.includes(output.errorCode)) return undefined;
  throw refusal(`etcd refused a request for ${path}: ${output.message}`, "see etcd's log, then run the command again");
}

function refusal(message: string, hint: string): CodisError {
  return failed('coordinator-refused', message, { hint });
}
