/** The nodes by which proxies advertise themselves to Jodis clients. */
import * as v from 'valibot';
import type { Client } from './client.js';
import { jodisDirectories } from './paths.js';
import type { JodisEntry } from './store.js';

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
