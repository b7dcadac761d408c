import { once } from 'node:events';
import { dirname } from 'node:path';
import { promisify } from 'node:util';

export function jodisPath({ jodis_addr: address, jodis_compatible: compatible, product_name: product }, token) {
  if (!address) return undefined;
  return compatible ? `/zk/codis/db_${product}/proxy/${token}` : `/jodis/${product}/proxy-${token}`;
}

/** Writes the ephemeral node that Jodis clients look for. Gives the function that withdraws it. */
export async function advertise(address, model) {
  const { default: zookeeper } = await import('node-zookeeper-client');
  const client = zookeeper.createClient(address, { sessionTimeout: 20_000 });
  const call = (name, ...args) => promisify(client[name]).call(client, ...args);
  client.connect();
  await once(client, 'connected');
  const { jodis_path: path, proxy_addr: addr, admin_addr: admin, start_time: start, token } = model;
  const entry = Buffer.from(JSON.stringify({ addr, admin, start, state: 'online', token }, null, 4));
  const withdraw = () => call('remove', path).catch(() => {});
  await call('mkdirp', dirname(path));
  await withdraw();
  await call('create', path, entry, zookeeper.CreateMode.EPHEMERAL);
  return withdraw;
}
