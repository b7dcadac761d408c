/** Requests to etcd's v2 keys API, the one that Codis uses. */
import * as v from 'valibot';
import { httpRequest } from '../clients/http.js';
import type { HttpResponse } from '../clients/http.js';
import { formatAddress } from '../model/address.js';
import type { Address } from '../model/address.js';
import { failed, messageOf } from '../model/errors.js';
import type { CodisError } from '../model/errors.js';
import { accessDenied, coordinatorLost } from './client.js';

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

export type EtcdNode = v.InferOutput<typeof Node>;

/** Resolves to undefined when the key is missing or a condition of the request does not hold. */
export type EtcdRequest = (
  method: 'GET' | 'PUT' | 'DELETE',
  path: string,
  parameters?: Readonly<Record<string, string>>,
) => Promise<EtcdNode | undefined>;

/** No such key, comparison failed, not a file, not a directory, key exists, directory not empty. */
const UNMET_CONDITIONS = [100, 101, 102, 104, 105, 108];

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
