import type { RedisConnection } from './redis.js';

/** Ends the other connections that match, given their fields in `CLIENT LIST`. The caller's own is spared. */
export async function killClients(
  connection: RedisConnection,
  matches: (client: ReadonlyMap<string, string>) => boolean,
): Promise<void> {
  const clients = (await connection.text(['CLIENT', 'LIST']))
    .split('\n')
    .map((line) => new Map([...line.matchAll(/([\w-]+)=(\S*)/g)].map(([, name = '', value = '']) => [name, value])));
  for (const client of clients.filter(matches)) await connection.call(['CLIENT', 'KILL', 'ID', client.get('id') ?? '']);
}
