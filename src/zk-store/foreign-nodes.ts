/** Reads the nodes that are not part of a product's topology: a fork's, Codis 2's, and those for Jodis clients. */
import * as v from 'valibot';
import { parseCodisJson } from '../model/codis-json.js';
import { messageOf, refused } from '../model/errors.js';
import { KNOWN_NODES } from '../model/topology.js';
import type { Client } from './client.js';
import { jodisDirectories, productPath } from './paths.js';
import type { JodisEntry } from './store.js';

export async function readSiblings(client: Client, product: string): Promise<Map<string, Buffer>> {
  const root = productPath(product);
  async function leavesOf(path: string): Promise<[string, Buffer][]> {
    const names = await sortedChildren(client, `${root}/${path}`);
    if (names.length > 0) return (await Promise.all(names.map((name) => leavesOf(`${path}/${name}`)))).flat();
    const node = await client.read(`${root}/${path}`);
    return node ? [[path, node.data]] : [];
  }
  const names = (await sortedChildren(client, root)).filter((name) => !KNOWN_NODES.includes(name));
  return new Map((await Promise.all(names.map(leavesOf))).flat());
}

/** Undefined for a node with no children. */
export async function readJsonTree(client: Client, path: string): Promise<object | undefined> {
  const entries: [string, unknown][] = [];
  for (const name of await sortedChildren(client, path)) {
    const child = `${path}/${name}`;
    entries.push([name, (await readJsonTree(client, child)) ?? (await readJsonLeaf(client, child))]);
  }
  return entries.length === 0 ? undefined : Object.fromEntries(entries);
}

async function readJsonLeaf(client: Client, path: string): Promise<unknown> {
  const text = (await client.read(path))?.data.toString();
  try {
    return text ? parseCodisJson(text) : null;
  } catch (error) {
    throw refused('corrupt-node', `${path} is not JSON: ${messageOf(error)}`);
  }
}

async function sortedChildren(client: Client, path: string): Promise<string[]> {
  return ((await client.list(path)) ?? []).sort();
}

const text = v.fallback(v.string(), '');
/** An entry that cannot be read still advertises something, so it is listed with empty fields. */
const Advertisement = v.fallback(
  v.pipe(v.string(), v.parseJson(), v.object({ token: text, admin: text, addr: text })),
  {
    token: '',
    admin: '',
    addr: '',
  },
);

/** The nodes by which proxies advertise themselves to Jodis clients. */
export async function readJodis(client: Client, product: string): Promise<JodisEntry[]> {
  const entries: JodisEntry[] = [];
  for (const directory of jodisDirectories(product)) {
    for (const [name, { data }] of await client.readChildren(directory)) {
      const { token, admin, addr } = v.parse(Advertisement, data.toString());
      entries.push({ path: `${directory}/${name}`, token, adminAddress: admin, proxyAddress: addr });
    }
  }
  return entries.sort((a, b) => (a.path < b.path ? -1 : 1));
}
