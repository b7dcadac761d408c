/** Cases that chance would rarely draw, on the simulation's models. The five rules are checked in these too. */
import { expect, it } from 'vitest';
import type { CodisError } from '../../src/model/errors.js';
import { runTransfer } from '../../src/transfer/engine.js';
import { purge } from '../../src/transfer/purge.js';
import type { Plan } from './plan.js';
import { BIG_PARTS, keyOf } from './servers.js';
import type { Key } from './servers.js';
import { simulate } from './simulate.js';
import type { Options, Result } from './simulate.js';
import type { World } from './world.js';

/** What one written key's name takes. */
const KEY_BYTES = 85;
const QUIET: Partial<Plan> = {
  ...{ use: 'move with one scan', slots: 2, namesPerSlot: 40, databases: [0], bigShare: 0, pageKeys: 5 },
  ...{ dirtyBytes: undefined, latencyMs: 1, feedLagMs: 0, replicaLagMs: 0, hasDetail: true, canWatchSink: true },
  ...{ allowsLateWrites: false, load: 0, mostFaults: 0 },
};

async function run(plan: Partial<Plan>, options: Options): Promise<Result> {
  const result = await simulate({ runTransfer, purge }, 1, { ...options, plan: { ...QUIET, ...plan }, isTraced: true });
  expect(result.violation, result.trace.slice(-200).join('\n')).toBeUndefined();
  return result;
}

let writes = 1e6;

function set(world: World, keys: readonly Key[], parts = 1): void {
  for (const key of keys) {
    const value = { parts: new Array<number>(parts).fill(++writes) };
    world.send([{ key, isBlind: true, apply: () => value }]);
  }
}

const keysIn = (world: World, index: number): Key[] => world.keys.filter(({ slot }) => slot === world.slots[index]);

it('switches the quiet slot, and then says with both rates that it cannot catch up with the busy one', async () => {
  let stall: { error: CodisError; switched: number[] } | undefined;
  const { world } = await run(
    { dirtyBytes: 20 * KEY_BYTES },
    {
      onRequest: (what, { world }) => stall ?? (what === 'read' && set(world, keysIn(world, 1))),
      onError: (error, { switched }) => (stall ??= { error, switched: [...switched] }),
    },
  );
  expect(stall?.switched).toEqual([world.slots[0]]);
  expect(stall?.error).toMatchObject({
    code: 'move-stalled',
    message: expect.stringMatching(/[1-9][\d,]* keys\/s are written, and [1-9][\d,]* keys\/s can be copied/),
    hint: expect.stringContaining('quieter time'),
  });
});

it('gives up if the writes outrun each last catch-up before the lock', async () => {
  let hasStalled = false;
  const { outcomes } = await run(
    { slots: 1, dirtyBytes: 20 * KEY_BYTES },
    {
      onRequest(_, { world }) {
        const isCatchingUp = world.scheduler.trace.findLast((line) => line.includes('phase'))?.endsWith('move');
        if (isCatchingUp && !hasStalled) set(world, world.keys);
      },
      onError: () => (hasStalled = true),
    },
  );
  expect(outcomes).toEqual(['move-stalled', 'done']);
});

it('stops on a signal within a few pages, however much is left to copy again', async () => {
  let pagesAfterWrites: number | undefined;
  let pages = 0;
  const { outcomes } = await run(
    { slots: 1, namesPerSlot: 6000, pageKeys: 1000, use: 'cutover' },
    {
      onRequest(what, { world, stop }) {
        if (what === 'exists' && pagesAfterWrites === undefined) {
          pagesAfterWrites = 0;
          set(world, world.keys);
        }
        if (what !== 'read' || pagesAfterWrites === undefined || pages > 0) return;
        pagesAfterWrites++;
        stop.abort('SIGINT');
      },
      onError: () => (pages = pagesAfterWrites ?? 0),
    },
  );
  expect(outcomes).toEqual(['interrupted', 'done']);
  // Of six, three are under way at a time.
  expect(pages).toBeOneOf([1, 2, 3, 4]);
});

it("leaves this tool's own keys alone on both sides", async () => {
  const [onSource, onTarget] = ['x', 'y'].map((name) => keyOf(0, `codis-admin:probe:{a}${name}`));
  const { world, outcomes } = await run(
    { use: 'move by waves' },
    {
      onRequest(what, { world }) {
        if (what !== 'lock') return;
        const [source, target] = [world.sources[0].master, world.targets[0].master];
        source.set(onSource, { parts: [1] }, 'client');
        target.set(onTarget, { parts: [2] }, 'client');
        source.set(onTarget, { parts: [3] }, 'client');
        source.set(onTarget, undefined, 'client');
      },
    },
  );
  const values = [world.sources[0], world.targets[0]].map(({ master }) => [master.get(onSource), master.get(onTarget)]);
  expect(outcomes).toEqual(['done']);
  expect(values).toEqual([
    [{ parts: [1] }, undefined],
    [undefined, { parts: [2] }],
  ]);
});

it.for(['scan', 'exists'])('works off written keys during the passes over a big key that comes at "%s"', async (at) => {
  let written = -1;
  const { seen } = await run(
    { latencyMs: 300, pageKeys: 1000, dirtyBytes: 10 * KEY_BYTES, use: 'cutover', parallel: 2, slots: 3 },
    {
      onRequest(what, { world, locked }) {
        if (what === at && written < 0) {
          written = 0;
          set(world, [keysIn(world, 0)[0]], BIG_PARTS);
        }
        if (what === 'read parts' && written < 12 && locked.length === 0) {
          set(world, keysIn(world, 2).slice(written, (written += 4)));
        }
        // The lock needs servers that are near.
        if (written === 12) Object.assign(world.plan, { latencyMs: 1 });
      },
    },
  );
  expect([written, seen.has('overflow')]).toEqual([12, false]);
});

it('reports a late write that it has seen, when the unlock fails', async () => {
  const { outcomes } = await run(
    { slots: 1 },
    {
      onRequest(what, { world, connections }) {
        if (what !== 'commit') return;
        world.execute(world.sources[0], { key: world.keys[0], isBlind: true, apply: () => ({ parts: [-2] }) });
        for (const connection of connections) if (connection.name === 'proxy0') connection.loses = 'replies';
      },
    },
  );
  expect(outcomes).toEqual(['late-write', 'last-copy', 'done']);
});

it('does not take a deletion in another database for the cause of a changed copy', async () => {
  let changed: Key | undefined;
  let namesake: Key | undefined;
  const { outcomes } = await run(
    { slots: 1, databases: [0, 1] },
    {
      onRequest(what, { world }) {
        const [source] = world.sources;
        if (what === 'lock' && changed === undefined) {
          changed = source.master.keys().find(({ database, name }) => database && source.master.get(keyOf(0, name)))!;
          world.seen.add('spoilt copy');
          world.execute(world.targets[0], { key: changed, isBlind: true, apply: () => ({ parts: [-2] }) });
        }
        if (what !== 'prepare' || namesake !== undefined) return;
        namesake = keyOf(0, changed!.name);
        world.execute(source, { key: namesake, isBlind: true, apply: () => undefined });
      },
    },
  );
  expect(outcomes).toEqual(['copy-differs', 'done']);
});
