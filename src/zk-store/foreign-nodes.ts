/** Nodes that Codis 3.2 does not define: a fork's, and Codis 2's. */
import { parseCodisJson } from '../model/codis-json.js';
import { KNOWN_NODES } from '../model/dump.js';
import { messageOf, refused } from '../model/errors.js';
import type { Client } from './client.js';
import { productPath } from './paths.js';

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
