/** Two pairs of groups move side by side, so one pair's fault finds the other at any step. */
import { describe, expect, it } from 'vitest';
import { unfinishedSlots } from '../../src/model/moves.js';
import { slotRange } from '../../src/model/slots.js';
import { expectKeysInPlace, snapshot, startCluster, succeeded } from '../support/index.js';
import { Clients } from './clients.js';
import { runScripted } from './faults.js';

const SLOTS = slotRange(0, 3);
const FLAGS = ['--batch', 1, '--timeout', '60s'];

describe.each([
  { servers: 'codis', method: 'semi-async', underLock: /^store 0=prepared/ },
  { servers: 'codis', method: 'copy', underLock: /^store 0=finished/ },
  { servers: 'redis', method: 'copy', underLock: /^store 0=finished/ },
] as const)('$method on $servers', async ({ servers, method, underLock }) => {
  const assign = { 1: '0-1', 3: '2-3' };
  const cluster = await startCluster({ servers, groups: 4, proxies: 2, coordinator: 'filesystem', assign });
  const clients = new Clients(cluster.proxies);
  const untouched = await snapshot(cluster);

  it.for([
    { fault: 'lost-reply', code: 0, targets: [2, 4] },
    { fault: 'crash', code: 1, targets: [1, 3] },
    { fault: 'refusal', code: 1, targets: [2, 4] },
  ] as const)('$fault while one pair holds a lock', async ({ fault, code, targets: [first, second] }) => {
    await clients.write(SLOTS);
    // The first request is only journalled, so that the second takes it along.
    await runScripted(cluster, ['slot-migrate', '--slots', '2-3', '--target', second, '--method', method], {
      fault: (effect) => /^CLIENT KILL|preparing|^SET/.test(effect) && 'crash',
    });
    const command = ['slot-migrate', '--slots', '0-1', '--target', first, '--method', method, ...FLAGS];
    let struck = 0;

    const result = await runScripted(cluster, command, {
      fault: (effect) => underLock.test(effect) && struck++ === 0 && fault,
    });

    const lockedSlots = async () =>
      (await Promise.all(cluster.proxies.map((proxy) => proxy.routes()))).flat().filter(({ locked }) => locked);
    expect(struck).toBeGreaterThan(0);
    expect(result.code, result.stderr).toBe(code);
    if (fault !== 'crash') {
      expect(await lockedSlots()).toEqual([]);
      await clients.write(SLOTS);
    }
    succeeded(await cluster.cli(...command));
    const topology = await cluster.topology();
    expect(unfinishedSlots(topology)).toEqual([]);
    expect(SLOTS.map((slot) => topology.slots[slot]!.group_id)).toEqual([first, first, second, second]);
    expect(await lockedSlots()).toEqual([]);
    await clients.read(SLOTS);
    await expectKeysInPlace(cluster, untouched);
  });
});
