/** The engine as a backup uses it: a sink that cannot be read back, and one lock that switches nothing. */
import { setImmediate } from 'node:timers/promises';
import { expect, it } from 'vitest';
import { CodisError, failed } from '../../src/model/errors.js';
import { runTransfer } from '../../src/transfer/engine.js';
import type { Difference, Page, Switch } from '../../src/transfer/interfaces.js';
import { ModelSink, ModelSource } from './ends.js';
import { loadEngine } from './load-engine.js';
import type { Engine } from './load-engine.js';
import { drawPlan } from './plan.js';
import { Random, Scheduler } from './scheduler.js';
import { areEqual } from './servers.js';
import type { Key, Value } from './servers.js';
import { Connection, Tool } from './tool.js';
import { World } from './world.js';

const FIRST = Number(process.env.SIM_SEED ?? 1);
const SEEDS = Number(process.env.SIM_SEEDS ?? (process.env.SIM_SEED === undefined ? 300 : 1));
const MOST_STEPS = 100_000;
const MOST_FAULTS = 4;
const MOST_TRIES = 30;

/** The target's model holds what loading the file would give. The engine can learn nothing of it. */
class ModelFile extends ModelSink {
  readonly isAppendOnly = true;

  override async *scan(): AsyncGenerator<Page> {}

  override compare = (): Promise<Difference[]> => Promise.resolve([]);
  override watch = (): Promise<undefined> => Promise.resolve(undefined);
  override awaitReplicas = (): Promise<boolean> => Promise.resolve(true);

  override write(key: Key, value: Value): void {
    this.connectionOf(key).server.set(key, value, 'tool');
  }
}

/** Gives `done` if the file is a moment under the last lock, the code of an error, or what went wrong. */
async function backUp(run: Engine['runTransfer'], seed: number, seen = new Set<string>()): Promise<string> {
  const [random, scheduler] = [new Random(seed), new Scheduler(false)];
  const plan = { ...drawPlan(random), use: 'cutover' } as const;
  const world = new World(scheduler, random, plan);
  // Its rules are those of a switch.
  Object.assign(world, { checker: new Proxy({}, { get: () => () => undefined }) });
  const routes = world.proxies.flatMap((proxy) => [...proxy.values()]);
  const unlock = (proxies = world.proxies): void =>
    proxies.forEach((proxy) => world.slots.forEach((slot) => world.push(proxy, slot)));
  const faults: Record<string, () => void> = {
    'foreign push': () => unlock([random.pick(world.proxies)]),
    freeze: () => (tool.frozenUntil = scheduler.now + random.between(10, 1000)),
    flush: () => random.pick(world.sources).master.flush(),
    'late reply': () => random.pick(tool.connections).delay('replyAt', random.between(10, 500)),
  };
  let struck = 0;
  const tool: Tool = new Tool(world, () => {
    const soon = (): number => random.between(0, 2 * plan.latencyMs);
    if (random.chance(plan.load)) scheduler.after(soon(), () => world.send([world.drawWrite()]));
    if (struck === MOST_FAULTS || !random.chance(tool.locked.length > 0 ? 0.05 : 0.003)) return;
    const fault = random.pick(Object.keys(faults));
    struck++;
    seen.add(fault);
    scheduler.after(soon(), faults[fault]);
  });

  let moments: Value[][] = [];
  const noteMoment = (): void => void moments.push(world.keys.map((key) => world.sourceOf(key.slot).master.get(key)));
  for (const { master } of world.sources) master.listeners.add(() => tool.locked.length > 0 && noteMoment());
  const proxies = new Connection(tool, 'the proxies');
  let [verdict, tries] = ['no commit', 0];
  const moment: Switch = {
    nextSlots: (remaining) => Promise.resolve(remaining),
    async nextWave(status, _signal, last) {
      if (last !== undefined && ++tries === MOST_TRIES) throw failed('switch-too-slow', last.reason);
      return status.ready().length < world.slots.length
        ? undefined
        : { slots: world.slots, budgetMs: 400, graceMs: 200 };
    },
    async whileLocked({ slots, budgetMs }, work) {
      await proxies.call('lock', () => {
        for (const route of routes) route.isLocked = true;
        [tool.locked, moments] = [slots, []];
        noteMoment();
      });
      await work(budgetMs).finally(() => proxies.call('unlock', () => (unlock(), (tool.locked = []))));
    },
    prepare: () => proxies.call('prepare', () => (routes.every(({ isLocked }) => isLocked) ? undefined : 'unlocked')),
    commit: () => Promise.resolve(),
    confirm() {
      const file = world.targets[0].master;
      const isFile = (values: Value[]): boolean =>
        world.keys.every((key, at) => areEqual(file.get(key), values[at], scheduler.now));
      verdict = moments.some(isFile) ? 'done' : 'no one moment';
      return Promise.resolve();
    },
    reportLateWrites: () => Promise.resolve(),
  };

  let outcome: string | undefined;
  run({
    ...{
      sources: world.sources.map((group) => new ModelSource(tool, group)),
      sink: new ModelFile(tool),
      switch: moment,
    },
    ...{ clock: tool.clock, throttle: tool.throttle, signal: tool.stop.signal },
    ...{ parallel: plan.parallel, dirtyBytes: plan.dirtyBytes },
  }).then(
    () => (outcome = verdict),
    (error: unknown) => (outcome = error instanceof CodisError ? error.code : String((error as Error).stack)),
  );
  await scheduler.runUntil(() => outcome !== undefined || scheduler.steps > MOST_STEPS);
  tool.isAlive = false;
  await setImmediate();
  return scheduler.violation ?? outcome ?? 'no end';
}

it('makes a file of one moment, or fails', { timeout: 300_000 + 200 * SEEDS }, async () => {
  const seen = new Set<string>();
  for (let seed = FIRST; seed < FIRST + SEEDS; seed++) {
    const outcome = await backUp(runTransfer, seed, seen);
    expect(['done', 'server-flushed', 'move-stalled', 'switch-too-slow'], `SIM_SEED=${seed}`).toContain(outcome);
    seen.add(outcome);
  }
  const paths = ['done', 'flush', 'foreign push', 'freeze', 'late reply', 'move-stalled', 'server-flushed'];
  if (SEEDS >= 300) expect(paths.filter((each) => !seen.has(each))).toEqual([]);
});

it(
  'catches an engine that trusts a comparison with the file after it has missed writes',
  { timeout: 300_000 },
  async () => {
    const engine = await loadEngine({ file: 'follower.ts', from: 'transfer.sink.isAppendOnly', to: 'false' });
    for (let seed = 1; seed <= 300; seed++) if ((await backUp(engine.runTransfer, seed)) === 'no one moment') return;
    expect.fail('no seed caught it');
  },
);
