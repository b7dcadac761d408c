/** One seed: runs the tool under faults, and again as an operator would, until a run ends well. */
import { CodisError } from '../../src/model/errors.js';
import { allEnded } from '../../src/model/stop.js';
import { ModelSink, ModelSource } from './ends.js';
import { inject } from './faults.js';
import type { Engine } from './load-engine.js';
import { drawPlan, isMove } from './plan.js';
import type { Plan } from './plan.js';
import { Random, Scheduler } from './scheduler.js';
import { keeperOn, leftoversOn, ModelSwitch } from './switch.js';
import { Tool } from './tool.js';
import type { Connection } from './tool.js';
import { STAGES, World } from './world.js';

/** From this run on there are no faults and few writes. One more may be needed to be told of a loss on each side. */
const FIRST_CALM_RUN = 4;
const MOST_RUNS = FIRST_CALM_RUN + 3;
const MOST_STEPS = 100_000;
/** Faults come most often near a switch and in a purge, where order matters most. */
const CRITICAL_REQUESTS = new Set(['prepare', 'commit', 'push', 'unlock', 'keeper', 'trust', 'purge', 'purge digest']);
const LOSSES = /failover|restart|flush|eviction/;

export interface Result {
  readonly violation: string | undefined;
  /** How each run ended: `done`, `killed`, or the code of its error. */
  readonly outcomes: readonly string[];
  readonly seen: ReadonlySet<string>;
  readonly trace: readonly string[];
  readonly world: World;
}

export interface Options {
  readonly isTraced?: boolean;
  readonly plan?: Partial<Plan>;
  /** For a case that is written by hand: called on each request of the tool. */
  readonly onRequest?: (what: string, tool: Tool) => unknown;
  readonly onError?: (error: CodisError, world: World) => void;
}

export async function simulate(engine: Engine, seed: number, options: Options = {}): Promise<Result> {
  const random = new Random(seed);
  const scheduler = new Scheduler(options.isTraced ?? false);
  const plan = { ...drawPlan(random), ...options.plan };
  scheduler.log?.(JSON.stringify(plan));
  const world = new World(scheduler, random, plan);
  const operator = new Operator(engine, world, options);
  const outcomes: string[] = [];
  while (outcomes.at(-1) !== 'done' && scheduler.violation === undefined) {
    if (outcomes.length === MOST_RUNS) scheduler.fail(`liveness: no run ends well: ${outcomes.join(', ')}`);
    else outcomes.push(await operator.runTool(outcomes.length + 1));
  }
  world.seen.add(plan.use);
  return { violation: scheduler.violation, outcomes, seen: world.seen, trace: scheduler.trace, world };
}

class Operator {
  private faults = 0;
  private hasBegunCopy = false;

  constructor(
    private readonly engine: Engine,
    private readonly world: World,
    private readonly options: Options,
  ) {}

  async runTool(count: number): Promise<string> {
    const { world } = this;
    const { scheduler, checker, random, plan } = world;
    const isCalm = count >= FIRST_CALM_RUN;
    let outcome: string | undefined;
    let stoppedAt = -1;
    const onRequest = (what: string, connection: Connection): void => {
      const soon = (): number => random.between(0, 2 * plan.latencyMs);
      this.options.onRequest?.(what, tool);
      if (random.chance(isCalm ? 0.02 : plan.load)) scheduler.after(soon(), () => world.send([world.drawWrite()]));
      const share = CRITICAL_REQUESTS.has(what) ? 0.15 : tool.locked.length > 0 ? 0.06 : 0.02;
      if (isCalm || !random.chance(share)) return;
      scheduler.after(soon(), () => {
        if (outcome !== undefined || !tool.isAlive || this.faults >= plan.mostFaults) return;
        const fault = random.pick(plan.faults);
        scheduler.log?.(`FAULT ${fault}`);
        if (!inject(fault, { tool, routes, connection })) return;
        this.faults++;
        world.seen.add(fault);
      });
    };
    const tool: Tool = new Tool(world, onRequest);
    const routes = new ModelSwitch(tool);
    tool.stop.signal.addEventListener('abort', () => (stoppedAt = scheduler.now));
    scheduler.log?.(`RUN ${count}`);
    checker.runBegins(tool);
    this.command(tool, routes, count > FIRST_CALM_RUN ? undefined : plan.dirtyBytes).then(
      () => (outcome = 'done'),
      (error: unknown) => (outcome = this.judge(error)),
    );
    const lastStep = scheduler.steps + MOST_STEPS;
    await scheduler.runUntil(() => outcome !== undefined || !tool.isAlive || scheduler.steps > lastStep);
    if (scheduler.violation !== undefined) return 'violation';
    if (outcome === undefined && tool.isAlive) scheduler.fail(`liveness: run ${count} does not end`);
    const ended = (outcome ??= 'killed');
    tool.isAlive = false;
    scheduler.log?.(`ENDED ${ended}`);
    world.seen.add(ended);

    // What the tool had sent still lands. Then a recovery ends its locks.
    let isQuiet = false;
    scheduler.at(Math.max(scheduler.now, tool.quietAt), () => (isQuiet = true));
    await scheduler.runUntil(() => isQuiet);
    for (const proxy of world.proxies) for (const slot of world.slots) world.push(proxy, slot);
    checker.runEnded(ended, ended === 'interrupted' ? stoppedAt : -1);
    if (ended === 'last-copy') this.dropByHand();
    return ended;
  }

  /** What each use does around the engine. */
  private async command(tool: Tool, routes: ModelSwitch, dirtyBytes?: number): Promise<void> {
    const { world, engine } = this;
    const { plan, checker } = world;
    const { clock, throttle } = tool;
    const context = { clock, throttle, signal: tool.stop.signal };
    const unswitched = world.slots.filter((slot) => !world.switched.has(slot));
    const switched = world.slots.filter((slot) => world.switched.has(slot) && !world.purged.has(slot));
    for (const target of this.hasBegunCopy && isMove(plan) ? world.targets : []) {
      const slots = unswitched.filter((slot) => world.targetOf(slot) === target);
      const keepers = [keeperOn(tool, world.sources[0], target, slots)];
      await engine.purge(context, { leftovers: leftoversOn(tool, target, world.sources), keepers });
    }
    const stale = (this.hasBegunCopy && !isMove(plan)) || plan.use === 'undo' ? unswitched : [];
    const sink = new ModelSink(tool);
    this.issueReceipts(tool, unswitched);
    const sources = world.sources.map((group) => new ModelSource(tool, group));
    checker.copyBegins([...unswitched, ...switched]);
    await engine.runTransfer({
      ...{ ...context, sources, sink, switch: routes, stale, switched },
      ...{ parallel: plan.parallel, dirtyBytes },
      onRepair: plan.use === 'cutover' ? () => world.seen.add('repair') : undefined,
    });
    if (plan.use !== 'import or export') return;
    await allEnded([sink.confirmIntact(world.slots), ...sources.map((source) => source.confirmIntact())]);
  }

  private issueReceipts(tool: Tool, slots: readonly number[]): void {
    const { world } = this;
    const hasSwitched = world.switched.size > world.purged.size;
    for (const group of [...world.sources, ...(hasSwitched ? [] : world.targets)]) {
      const { server } = tool.to(group);
      world.baselines.set(group.name, { flushes: server.flushes, restarts: server.restarts });
    }
    for (const slot of slots) {
      tool.to(world.targetOf(slot)).server.set(world.receiptOf(slot), { parts: [STAGES.copying] }, 'tool');
    }
    this.hasBegunCopy = true;
  }

  /** Gives the code. A failure needs a cause. */
  private judge(error: unknown): string {
    const { scheduler, seen } = this.world;
    if (!(error instanceof CodisError)) {
      scheduler.fail(`the engine crashed: ${(error as Error).stack}`);
      return 'crashed';
    }
    scheduler.log?.(`ERROR ${error.message}`);
    this.options.onError?.(error, this.world);
    const hasLost = [...seen].some((each) => LOSSES.test(each));
    const hasCause = {
      'copy-differs': hasLost || seen.has('spoilt copy'),
      'last-copy': hasLost || seen.has('late write named'),
      'deletion-unsafe': false,
    }[error.code as string];
    if (hasCause === false) scheduler.fail(`a false alarm: ${error.message}`);
    return error.code;
  }

  /** As `key strays --drop` does, once the operator has looked at the keys that the purge refused to delete. */
  private dropByHand(): void {
    const { world } = this;
    for (const { master } of [...world.sources, ...world.targets]) {
      for (const key of world.keys) {
        if (master.group !== world.ownerOf(key.slot)) master.set(key, undefined, 'redis');
      }
    }
    world.checker.acceptLoss([...world.switched]);
  }
}
