/** A small cluster whose slots move back and forth, and what must hold of it whatever befalls a move. */
import { expect } from 'vitest';
import { unfinishedSlots } from '../../src/model/moves.js';
import { slotOfKey } from '../../src/model/slots.js';
import { connectorFor } from '../../src/zk-store/index.js';
import { openStore } from '../../src/zk-store/index.js';
import { productPath } from '../../src/zk-store/paths.js';
import { expectKeysInPlace, keyInSlot, snapshot, startCluster, succeeded } from '../support/index.js';
import type { CliArgs, Cluster, ClusterOptions, ProxyRoute, Snapshot } from '../support/index.js';
import { Clients, DATABASES } from './clients.js';
import { runScripted, type Script, type ScriptedResult } from './faults.js';

/** They move in two waves. */
export const SLOTS = [0, 1, 2];
export const RESUME = ['slot-migrate', '--resume'];
export const ABORT = ['slot-migrate', '--abort'];

export const MOVERS = {
  'codis semi-async': { servers: 'codis', flags: ['--method', 'semi-async'] },
  'codis sync': { servers: 'codis', flags: ['--method', 'sync'] },
  'codis copy': { servers: 'codis', flags: [] },
  stock: { servers: 'redis', flags: [] },
} as const;

export type Mover = keyof typeof MOVERS;

/** Long enough that a busy machine causes no fault of its own. */
const PATIENCE = ['--timeout', '60s'];

export class Stage {
  /** Where all of `SLOTS` were when the move began. */
  source = 1;
  readonly clients: Clients;

  private constructor(
    readonly cluster: Cluster,
    readonly mover: Mover,
    private readonly untouched: Snapshot,
  ) {
    this.clients = new Clients(cluster.proxies);
  }

  static async start(mover: Mover, options: ClusterOptions = {}): Promise<Stage> {
    // Each group keeps one slot, and the proxies their connections to it.
    const assign = { 1: '0-3', 2: '4' };
    const cluster = await startCluster({ servers: MOVERS[mover].servers, proxies: 2, assign, ...options });
    await removeUnassignedNodes(cluster);
    for (const slot of [...SLOTS, 3, 4]) {
      for (const client of DATABASES.map((db) => cluster.proxies[0]!.client(db))) {
        await client.set(keyInSlot(slot, 'string'), slot, 'EX', 86_400);
        await client.rpush(keyInSlot(slot, 'list'), 'a', 'b');
      }
    }
    const stage = new Stage(cluster, mover, await snapshot(cluster));
    await stage.clients.write(SLOTS);
    return stage;
  }

  get target(): number {
    return 3 - this.source;
  }

  get move(): CliArgs {
    return ['slot-migrate', '--slots', SLOTS.join(), '--target', this.target];
  }

  withFlags(command: CliArgs): CliArgs {
    return [
      ...command,
      ...PATIENCE,
      ...(command[0] === 'slot-migrate' ? ['--batch', 2, ...MOVERS[this.mover].flags] : []),
    ];
  }

  /** Clients write just before each lock, and the proxies must agree after each single push. */
  async run(command: CliArgs, script: Script = {}): Promise<ScriptedResult> {
    const tables = await this.tables();
    const problems: unknown[] = [];
    const note = (error: unknown) => void problems.push(error);
    const result = await runScripted(this.cluster, this.withFlags(command), {
      ...script,
      beforePush: async (routes) => {
        const locking = routes.filter(({ locked }) => locked).map(({ id }) => id);
        await this.clients.write(unlocked(tables, locking)).catch(note);
      },
      afterPush: async (proxy, routes) => {
        for (const route of routes) tables[proxy]![route.id] = route as ProxyRoute;
        await this.expectAgreement(tables).catch(note);
        await script.afterPush?.(proxy, routes).catch(note);
      },
    });
    if (problems.length > 0) throw problems[0];
    return result;
  }

  /** Between a run that stopped and the next. */
  async serveClients(): Promise<void> {
    const tables = await this.tables();
    await this.expectAgreement(tables);
    await this.clients.write(unlocked(tables, SLOTS));
  }

  async lockedSlots(): Promise<number[]> {
    const free = unlocked(await this.tables(), SLOTS);
    return SLOTS.filter((slot) => !free.includes(slot));
  }

  /** Who must own each slot once this command has ended well. */
  async ownersAfter(command: CliArgs): Promise<number[]> {
    if (command !== RESUME && command !== ABORT) return SLOTS.map(() => this.target);
    const topology = await this.cluster.topology();
    return SLOTS.map((slot) => {
      const move = unfinishedSlots(topology).find((each) => each.slot === slot);
      if (move === undefined) return topology.slots[slot]!.group_id;
      return command === ABORT || move.returnTrip ? this.source : this.target;
    });
  }

  /** Runs a command with no fault, checks everything, and gets ready for the next move. */
  async finishWith(command: CliArgs): Promise<void> {
    const owners = await this.ownersAfter(command);
    succeeded(await this.run(command));
    await this.expectAtRest(owners);
  }

  /** Nothing is unfinished, locked, lost, stray or back from the dead. Then gathers the slots for the next move. */
  async expectAtRest(owners: readonly number[]): Promise<void> {
    const topology = await this.cluster.topology();
    expect(unfinishedSlots(topology)).toEqual([]);
    expect(SLOTS.map((slot) => topology.slots[slot]!.group_id)).toEqual(owners);
    for (const table of await this.tables()) {
      expect(
        SLOTS.map((slot) => [table[slot]!.backend_addr_group_id, table[slot]!.migrate_from, table[slot]!.locked]),
      ).toEqual(owners.map((owner) => [owner, undefined, undefined]));
    }
    await this.expireProbes();
    await expectKeysInPlace({ servers: this.cluster.servers, topology: () => topology }, this.untouched);
    await this.clients.read(SLOTS);
    if (owners.includes(this.source) && owners.includes(this.target)) succeeded(await this.run(this.move));
    if (owners.includes(this.target)) this.source = this.target;
  }

  /** Ends the lock of a frozen run, in place of the wait for it to lapse. */
  async lapseLock(): Promise<void> {
    const store = openStore(this.cluster.coordinator, 60_000);
    const owner = await store.readLock(this.cluster.product);
    expect(await store.removeLock(this.cluster.product, owner!)).toBe(true);
    await store.close();
  }

  private tables(): Promise<ProxyRoute[][]> {
    return Promise.all(this.cluster.proxies.map((proxy) => proxy.routes()));
  }

  /** Two open routes must name one server, and may differ on where to look first only once nothing is there. */
  private async expectAgreement(tables: ProxyRoute[][]): Promise<void> {
    for (const slot of unlocked(tables, SLOTS)) {
      const [a, b] = tables.map((table) => table[slot]!) as [ProxyRoute, ProxyRoute];
      expect(a.backend_addr, `the proxies' servers for slot ${slot}`).toBe(b.backend_addr);
      if (a.migrate_from === b.migrate_from) continue;
      const source = this.cluster.servers.find(({ address }) => address === (a.migrate_from ?? b.migrate_from))!;
      const keys = (await Promise.all(DATABASES.map((db) => source.client(db).keysBuffer('*')))).flat();
      const hidden = keys.filter((key) => slotOfKey(key) === slot).map(String);
      expect(hidden, `keys of slot ${slot} that only one proxy looks for`).toEqual([]);
    }
  }

  /** A crashed check leaves its probe, which must be gone by itself in time. */
  private async expireProbes(): Promise<void> {
    for (const client of this.cluster.servers.map((server) => server.client())) {
      for (const key of await client.keys('codis-admin:probe:*')) {
        expect(await client.pttl(key)).not.toBe(-1);
        await client.del(key);
      }
    }
  }
}

function unlocked(tables: ProxyRoute[][], slots: readonly number[]): number[] {
  return slots.filter((slot) => SLOTS.includes(slot) && tables.every((table) => !table[slot]!.locked));
}

/** A missing node also means unassigned, and each of the many runs has a thousand fewer to read. */
async function removeUnassignedNodes(cluster: Cluster): Promise<void> {
  const client = await connectorFor(cluster.coordinator, 60_000)();
  for (const { id } of (await cluster.topology()).slots.filter((slot) => slot.group_id === 0)) {
    await client.removeTree(`${productPath(cluster.product)}/slots/slot-${String(id).padStart(4, '0')}`);
  }
  await client.close();
}
