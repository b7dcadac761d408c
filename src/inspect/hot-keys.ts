/** Finds the busiest keys and slots by watching the servers with MONITOR for a short time. */
import { keyPositions, readCommandTable } from '../clients/command-table.js';
import type { CommandTable } from '../clients/command-table.js';
import { argumentBytes, monitor } from '../clients/monitor.js';
import type { MonitoredCommand } from '../clients/monitor.js';
import { readInfo } from '../clients/server-info.js';
import { keyFields } from '../model/keys.js';
import { counted, formatDuration, sum } from '../model/quantities.js';
import type { HotKey, HotKeyReport, HotSlot } from '../model/reports.js';
import { servingGroup } from '../model/routes.js';
import { ALL_SLOTS, slotOfKey } from '../model/slots.js';
import { slotOf } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';
import { readLiveTopology, requireGroupsInScope, survey } from './survey.js';
import type { Scope } from './survey.js';

interface HotKeyRequest extends Scope {
  readonly top: number;
  readonly durationMs: number;
  readonly maxCommands: number;
}

interface MonitoredServer {
  readonly slots: ReadonlySet<number>;
  readonly commands: CommandTable;
  readonly isMaster: boolean;
}

interface HitCounts {
  /** By `DATABASE KEY`, with the key's bytes as Latin-1. */
  readonly keys: HeavyHitters;
  readonly hitsBySlot: number[];
}

/** These two limits bound the memory. A key longer than `MAX_KEY_BYTES` counts toward its slot only. */
const TRACKED_KEYS = 10_000;
const MAX_KEY_BYTES = 4096;

/**
 * A move's own traffic. That includes SLOTSMGRT-EXEC-WRAPPER: the command inside it is reported again by itself, on
 * the source if the key is still there and else on the target, so counting the wrapper would count it twice.
 */
const MIGRATION_COMMANDS = /^(SLOTS|MIGRATE$|RESTORE)/;

export async function findHotKeys(cluster: Cluster, request: HotKeyRequest): Promise<HotKeyReport> {
  const topology = await readLiveTopology(cluster);
  const servers = requireGroupsInScope(topology, request).flatMap(({ group, slots }) =>
    group.servers.map(({ server }) => ({ address: server, group: group.id, slots })),
  );
  // All connect first, so that every server is watched for the same time, and a dead one prolongs nobody's MONITOR.
  const ready = await survey(cluster, servers, async (server) => {
    const connection = await cluster.remotes.connect(server.address);
    const { isMaster } = await readInfo(connection, 'replication');
    return { ...server, connection, isMaster, commands: await readCommandTable(connection) };
  });
  cluster.report.note(
    `Watching ${counted(ready.answers.length, 'server')} with MONITOR for ${formatDuration(request.durationMs)}, ` +
      `or ${counted(request.maxCommands, 'command')}.`,
  );
  cluster.report.note("Meanwhile a busy server's throughput can fall by half or more.");

  const counts: HitCounts = { keys: new HeavyHitters(TRACKED_KEYS), hitsBySlot: ALL_SLOTS.map(() => 0) };
  const started = performance.now();
  const { promise: stopped, stop } = stopper();
  const deadline = setTimeout(stop, request.durationMs);
  let commandsSeen = 0;
  const watched = await survey(cluster, ready.answers, async (server) => {
    const count = counterFor(server, counts);
    await monitor(server.connection, stopped, (command) => {
      if (commandsSeen >= request.maxCommands) return;
      count(command);
      if (++commandsSeen === request.maxCommands) stop();
    });
    return { address: server.address, group: server.group, role: server.isMaster ? 'master' : 'replica' } as const;
  }).finally(() => clearTimeout(deadline));

  return {
    ...rank(topology, counts, request.top),
    commandsSeen,
    elapsedMs: Math.round(performance.now() - started),
    stoppedBy: commandsSeen === request.maxCommands ? 'max-commands' : 'duration',
    servers: watched.answers,
    unanswered: [...ready.unanswered, ...watched.unanswered],
  };
}

function stopper(): { promise: Promise<void>; stop: () => void } {
  let stop = (): void => undefined;
  const promise = new Promise<void>((resolve) => (stop = resolve));
  return { promise, stop };
}

/** Counts each request once, on the server that a client sent it to. */
function counterFor(
  { slots, commands, isMaster }: MonitoredServer,
  counts: HitCounts,
): (command: MonitoredCommand) => void {
  let scriptNamedKeys = false;
  return ({ database, inScript, words }) => {
    const name = words[0]?.toUpperCase() ?? '';
    if (MIGRATION_COMMANDS.test(name)) return;
    // A replica also runs its master's writes and scripts.
    if (!isMaster && (inScript || commands.get(name)?.readOnly !== true)) return;
    // A script counts for the keys that it declares. Only if it declares none do the commands inside it count.
    if (inScript && scriptNamedKeys) return;
    const positions = keyPositions(commands, words);
    if (!inScript) scriptNamedKeys = positions.length > 0;
    for (const position of positions) {
      const key = argumentBytes(words[position] ?? '');
      const slot = slotOfKey(key);
      if (!slots.has(slot)) continue;
      counts.hitsBySlot[slot] = (counts.hitsBySlot[slot] ?? 0) + 1;
      if (key.length <= MAX_KEY_BYTES)
        counts.keys.add(`${database} ${key.toString('latin1')}`, commands.get(name)?.name ?? '');
    }
  };
}

function rank(topology: Topology, counts: HitCounts, top: number): Pick<HotKeyReport, 'keys' | 'slots' | 'hits'> {
  const total = sum(counts.hitsBySlot);
  const inSlot = (slot: number, hits: number): HotSlot => ({
    slot,
    group: servingGroup(slotOf(topology, slot)),
    hits,
    share: hits / total,
  });
  const keys = counts.keys.top(top).map(([name, { hits, uncounted, hitsByKind }]): HotKey => {
    const key = Buffer.from(name.slice(name.indexOf(' ') + 1), 'latin1');
    const commands = Object.fromEntries([...hitsByKind].sort(([, a], [, b]) => b - a));
    return { ...keyFields(key), database: parseInt(name), ...inSlot(slotOfKey(key), hits), uncounted, commands };
  });
  const slots = counts.hitsBySlot.flatMap((hits, slot) => (hits > 0 ? inSlot(slot, hits) : []));
  return { keys, slots: slots.sort((a, b) => b.hits - a.hits).slice(0, top), hits: total };
}

interface Hitter {
  /** Counted since the name last entered the table, so a lower bound. */
  hits: number;
  /** The most hits that the name can have had before it entered the table. */
  readonly uncounted: number;
  readonly hitsByKind: Map<string, number>;
}

/**
 * The most frequent names of a stream, in fixed memory: when the table is full, its colder half is evicted. A name with
 * more than 2/capacity of all hits is always in it. This is Space-Saving, evicting in batches.
 */
export class HeavyHitters {
  private readonly table = new Map<string, Hitter>();
  /** No evicted name has had more hits. */
  private maxEvictedHits = 0;

  constructor(private readonly capacity: number) {}

  add(name: string, kind: string): void {
    let hitter = this.table.get(name);
    if (hitter === undefined) {
      if (this.table.size >= this.capacity) this.evictColderHalf();
      hitter = { hits: 0, uncounted: this.maxEvictedHits, hitsByKind: new Map() };
      this.table.set(name, hitter);
    }
    hitter.hits++;
    hitter.hitsByKind.set(kind, (hitter.hitsByKind.get(kind) ?? 0) + 1);
  }

  top(count: number): [name: string, hitter: Hitter][] {
    return [...this.table].sort(([, a], [, b]) => b.hits - a.hits).slice(0, count);
  }

  private evictColderHalf(): void {
    const bounds = Float64Array.from(this.table.values(), ({ hits, uncounted }) => hits + uncounted).sort();
    this.maxEvictedHits = bounds[bounds.length >> 1] ?? 0;
    for (const [name, { hits, uncounted }] of this.table) {
      if (hits + uncounted <= this.maxEvictedHits) this.table.delete(name);
    }
  }
}
