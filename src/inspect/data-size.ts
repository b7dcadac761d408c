/** How much of a server's memory is its keys, by its own INFO. A sample of the keys is checked against this. */
import type { Server } from '../clients/remotes.js';
import { sum } from '../model/quantities.js';

/** Redis 3.2 does not report these two. */
const CODIS_STARTUP_BYTES = 3.3 * 1024 * 1024;
const CLIENT_BYTES = 20 * 1024;
/** The main table and that of the TTLs, which no key's own size includes. */
const TABLE_BYTES = { perKey: 16, perTtl: 40 };

export function dataBytesOf({ usedMemory, keyspace, fields }: Server): number {
  const field = (name: string): number | undefined => (fields.has(name) ? Number(fields.get(name)) : undefined);
  const backlog = field('repl_backlog_active') === 1 ? field('repl_backlog_size') : 0;
  const ttls = [...keyspace.keys()].map((database) => /expires=(\d+)/.exec(fields.get(`db${database}`) ?? '')?.[1]);
  const overheads = [
    field('used_memory_startup') ?? CODIS_STARTUP_BYTES,
    field('mem_clients_normal') ?? (field('connected_clients') ?? 0) * CLIENT_BYTES,
    field('mem_replication_backlog') ?? backlog,
    ...['mem_clients_slaves', 'mem_aof_buffer', 'used_memory_scripts'].map(field),
    sum(keyspace.values()) * TABLE_BYTES.perKey,
    sum(ttls.map((count) => Number(count ?? 0))) * TABLE_BYTES.perTtl,
  ];
  return Math.max(0, usedMemory - sum(overheads.map((bytes) => bytes ?? 0)));
}
