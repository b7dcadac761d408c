/** Finds the busiest keys and slots by watching the servers with MONITOR for a short time. */
import { keyPositions, readCommandTable } from '../clients/command-table.js';
import type { CommandTable } from '../clients/command-table.js';
import { argumentBytes, monitor } from '../clients/monitor.js';
import type { MonitoredCommand } from '../clients/monitor.js';
import { readInfo } from '../clients/server-info.js';
import type { Cluster } from '../edit/cluster.js';
import type { HotKey, HotKeyReport, HotSlot } from '../model/inspection.js';
import { keyFields } from '../model/key-name.js';
import { counted, formatDuration, sum } from '../model/quantities.js';
import { servingGroup } from '../model/routes.js';
import { ALL_SLOTS, slotOfKey } from '../model/slots.js';
import { slotOf } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { HeavyHitters } from './heavy-hitters.js';
import { readLiveTopology, requireHoldings, survey } from './survey.js';
import type { Scope } from './survey.js';

export interface HotKeyRequest extends Scope {
  readonly top: number;
  readonly durationMs: number;
  readonly maxCommands: number;
}

interface Watched {
  readonly slots: ReadonlySet<number>;
  readonly commands: CommandTable;
  readonly isMaster: boolean;
}

interface Tally {
  /** By `DATABASE KEY`, with the key's bytes as Latin-1. */
  readonly keys: HeavyHitters;
  readonly hitsBySlot: number[];
}

/** These two bound the memory. A longer key counts toward its slot only. */
const TRACKED_KEYS = 10_000;
const LONGEST_KEY = 4096;

/**
 * A move's own traffic. That includes SLOTSMGRT-EXEC-WRAPPER: the command inside it is reported again by itself, on
 * the source if the key is still there and else on the target, so counting the wrapper would count it twice.
 */
const MOVING_KEYS = /^(SLOTS|MIGRATE$|RESTORE)/;

export async function findHotKeys(cluster: Cluster, request: HotKeyRequest): Promise<HotKeyReport> {
  const topology = await readLiveTopology(cluster);
  const servers = requireHoldings(topology, request).flatMap(({ group, slots }) =>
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

  const tally: Tally = { keys: new HeavyHitters(TRACKED_KEYS), hitsBySlot: ALL_SLOTS.map(() => 0) };
  const started = performance.now();
  const { promise: enough, stop } = stopper();
  const deadline = setTimeout(stop, request.durationMs);
  let commandsSeen = 0;
  const watched = await survey(cluster, ready.answers, async (server) => {
    const count = counterFor(server, tally);
    await monitor(server.connection, enough, (command) => {
      if (commandsSeen >= request.maxCommands) return;
      count(command);
      if (++commandsSeen === request.maxCommands) stop();
    });
    return { address: server.address, group: server.group, role: server.isMaster ? 'master' : 'replica' } as const;
  }).finally(() => clearTimeout(deadline));

  return {
    ...rank(topology, tally, request.top),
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
function counterFor({ slots, commands, isMaster }: Watched, tally: Tally): (command: MonitoredCommand) => void {
  let scriptNamedKeys = false;
  return ({ database, inScript, words }) => {
    const name = words[0]?.toUpperCase() ?? '';
    if (MOVING_KEYS.test(name)) return;
    // A replica also runs its master's writes and scripts.
    if (!isMaster && (inScript || commands.get(name)?.readOnly !== true)) return;
    // A script stands for the keys that it names. Only one that names none is known by what it runs.
    if (inScript && scriptNamedKeys) return;
    const positions = keyPositions(commands, words);
    if (!inScript) scriptNamedKeys = positions.length > 0;
    for (const position of positions) {
      const key = argumentBytes(words[position] ?? '');
      const slot = slotOfKey(key);
      if (!slots.has(slot)) continue;
      tally.hitsBySlot[slot] = (tally.hitsBySlot[slot] ?? 0) + 1;
      if (key.length <= LONGEST_KEY)
        tally.keys.add(`${database} ${key.toString('latin1')}`, commands.get(name)?.name ?? '');
    }
  };
}

function rank(topology: Topology, tally: Tally, top: number): Pick<HotKeyReport, 'keys' | 'slots' | 'hits'> {
  const total = sum(tally.hitsBySlot);
  const inSlot = (slot: number, hits: number): HotSlot => ({
    slot,
    group: servingGroup(slotOf(topology, slot)),
    hits,
    share: hits / total,
  });
  const keys = tally.keys.top(top).map(([name, { hits, uncounted, hitsByKind }]): HotKey => {
    const key = Buffer.from(name.slice(name.indexOf(' ') + 1), 'latin1');
    const commands = Object.fromEntries([...hitsByKind].sort(([, a], [, b]) => b - a));
    return { ...keyFields(key), database: parseInt(name), ...inSlot(slotOfKey(key), hits), uncounted, commands };
  });
  const slots = tally.hitsBySlot.flatMap((hits, slot) => (hits > 0 ? inSlot(slot, hits) : []));
  return { keys, slots: slots.sort((a, b) => b.hits - a.hits).slice(0, top), hits: total };
}
