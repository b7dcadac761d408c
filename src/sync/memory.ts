/** Whether the target has the memory for a copy. */
import type { ServerInfo } from '../clients/server-info.js';
import type { CutoverFinding } from '../model/cutover.js';
import { formatBytes, sum } from '../model/quantities.js';
import { problem, warning } from './findings.js';
import { Sides } from './sides.js';

/** The memory of an empty server, where INFO does not give it. */
const EMPTY_SERVER_BYTES = 3 * 1024 * 1024;
const LEDGER_BYTES_PER_KEY = 10;

/** An estimate: keys are taken to spread evenly over the hash slots, and to need as much memory as on Codis. */
export async function checkMemory(sides: Sides, copies: number, allowEviction: boolean): Promise<CutoverFinding[]> {
  const { sources, target, databases } = sides;
  const infos = sources.map(({ info }) => info);
  const allKeys = sum(infos.flatMap(({ keyspace }) => [...keyspace.values()]));
  const bytesPerKey = sum(infos.map(dataBytes)) / Math.max(1, allKeys) + LEDGER_BYTES_PER_KEY;
  const needed = Math.max(0, databases.countKeys(infos) - copies) * bytesPerKey;
  return (await target.masters()).flatMap(({ address, info }) => {
    if (info.maxMemory === 0) return [];
    const share = (needed * target.owners.filter((owner) => owner === address).length) / target.sharding.count;
    const policy = info.fields.get('maxmemory_policy') ?? 'noeviction';
    const free = Math.max(0, info.maxMemory - info.usedMemory);
    if (share > free) {
      const message = `the target ${address} needs about ${formatBytes(share)} for its keys, and has ${formatBytes(free)} free`;
      const finding = allowEviction && policy !== 'noeviction' ? warning : problem;
      return [
        finding(
          'target-full',
          message,
          'give the target more memory or more masters; for a cache that evicts, add --allow-eviction',
        ),
      ];
    }
    if (policy === 'noeviction') return [];
    const message = `the target ${address} evicts keys when it is full (${policy}), and the run stops if it does`;
    return [warning('target-evicts', message, 'leave it room to grow, or set its maxmemory-policy to noeviction')];
  });
}

function dataBytes({ usedMemory, fields }: ServerInfo): number {
  const backlog = fields.get('repl_backlog_active') === '1' ? fields.get('repl_backlog_size') : 0;
  const idle = Number(fields.get('used_memory_startup') ?? EMPTY_SERVER_BYTES);
  return Math.max(0, usedMemory - idle - Number(fields.get('mem_replication_backlog') ?? backlog));
}
