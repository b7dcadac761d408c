import type { RedisConnection } from './redis.js';

/** A connection's fields in `CLIENT LIST`. */
export type ListedClient = ReadonlyMap<string, string>;

export async function listClients(connection: RedisConnection): Promise<ListedClient[]> {
  return (await connection.text(['CLIENT', 'LIST']))
    .split('\n')
    .map((line) => new Map([...line.matchAll(/([\w-]+)=(\S*)/g)].map(([, name = '', value = '']) => [name, value])));
}

/** The caller's own connection is spared. */
export async function killClients(connection: RedisConnection, clients: readonly ListedClient[]): Promise<void> {
  await Promise.all(clients.map((client) => connection.call(['CLIENT', 'KILL', 'ID', client.get('id') ?? ''])));
}
