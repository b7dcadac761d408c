/** One process of the tool: its clock, its throttle, and its connections, each of which keeps its messages in order. */
import { failed } from '../../src/model/errors.js';
import { throwIfStopped } from '../../src/model/stop.js';
import type { Clock, Throttle } from '../../src/transfer/interfaces.js';
import type { Group, Server } from './servers.js';
import type { World } from './world.js';

const TIMEOUT_MS = 3000;
/** Far more than any step needs. */
const MOST_CALLS_WITHOUT_IO = 5000;

export class Tool {
  readonly stop = new AbortController();
  readonly connections: Connection[] = [];
  isAlive = true;
  frozenUntil = 0;
  pausedUntil = 0;
  /** It was frozen for longer than the coordinator waits. */
  hasLostSession = false;
  /** It was frozen, so no deadline holds. */
  wasDelayed = false;
  /** It lost a server or a feed, or cannot know whether its commit was stored. */
  wasCutOff = false;
  /** The slots that it has locked, or is about to. */
  locked: readonly number[] = [];
  /** When its last request lands. */
  quietAt = 0;
  private readonly byServer = new Map<Group, ServerConnection>();
  private readonly held: (() => void)[] = [];
  private calls = { step: 0, count: 0 };

  /** `onRequest` is where load and faults come in. */
  constructor(
    readonly world: World,
    readonly onRequest: (what: string, connection: Connection) => void,
  ) {
    for (const group of [...world.sources, ...world.targets]) {
      this.byServer.set(group, new ServerConnection(this, group.master));
    }
  }

  /** It never reconnects. */
  to(group: Group): ServerConnection {
    return this.byServer.get(group) as ServerConnection;
  }

  /** Runs code of the tool, as soon as it can run any. */
  deliver(run: () => void): void {
    const { scheduler } = this.world;
    if (!this.isAlive) return;
    if (scheduler.now >= this.frozenUntil && this.held.length === 0) return run();
    if (this.held.push(run) === 1) this.thaw();
  }

  readonly clock: Clock = {
    now: () => {
      this.refuseSpinning();
      return this.world.scheduler.now;
    },
    sleep: (milliseconds, signal) =>
      new Promise((resolve) => {
        if (signal?.aborted) return resolve();
        const wake = (): void => {
          signal?.removeEventListener('abort', wake);
          resolve();
        };
        signal?.addEventListener('abort', wake);
        this.world.scheduler.after(milliseconds, () => this.deliver(wake));
      }),
  };

  private readonly rest = async (signal: AbortSignal): Promise<void> => {
    const { scheduler } = this.world;
    if (this.locked.length > 0) scheduler.fail('rule 1: the engine came to a safe point with slots locked');
    if (scheduler.now < this.pausedUntil) await this.clock.sleep(this.pausedUntil - scheduler.now, signal);
    throwIfStopped(signal);
  };

  readonly throttle: Throttle = {
    enter: (phase) => this.world.scheduler.log?.(`phase ${phase}`),
    batchSize: (most) => Math.min(most, this.world.plan.pageKeys),
    pace: (_keys, _since, signal) => this.rest(signal),
    paceCompared: (_keys, _since, signal) => this.rest(signal),
    pacePurged: (_keys, _since, signal) => this.rest(signal),
    paceMembers: (_parts, _since, signal) => this.rest(signal),
    checkpoint: this.rest,
    takeBackKeys: () => undefined,
    inLane: (work) => work(this.throttle),
  };

  private thaw(): void {
    const { scheduler } = this.world;
    scheduler.at(Math.max(scheduler.now, this.frozenUntil), () => {
      if (scheduler.now >= this.frozenUntil && this.isAlive) this.held.shift()?.();
      if (this.held.length > 0 && this.isAlive) this.thaw();
    });
  }

  /** A loop that awaits only settled promises would never let the scheduler run. */
  private refuseSpinning(): void {
    const { scheduler } = this.world;
    if (this.calls.step !== scheduler.steps) this.calls = { step: scheduler.steps, count: 0 };
    if (++this.calls.count < MOST_CALLS_WITHOUT_IO) return;
    scheduler.fail('liveness: the engine loops with no I/O');
    throw new Error('spinning');
  }
}

export class Connection {
  /** From here on it loses its requests, or only their replies. */
  loses: 'requests' | 'replies' | undefined;
  private requestAt = 0;
  private replyAt = 0;

  constructor(
    protected readonly tool: Tool,
    readonly name: string,
    private readonly lagMs = 0,
    private readonly errorCode: 'server-unreachable' | 'coordinator-lost' | 'feed-broken' = 'server-unreachable',
  ) {
    tool.connections.push(this);
  }

  /** Holds up its next request or reply, and all behind it. */
  delay(direction: 'requestAt' | 'replyAt', milliseconds: number): void {
    this[direction] = Math.max(this[direction], this.tool.world.scheduler.now + milliseconds);
  }

  /** `run` is what the other end does. */
  call<T>(what: string, run: () => T): Promise<T> {
    const { tool } = this;
    const { scheduler } = tool.world;
    tool.onRequest(what, this);
    this.requestAt = Math.max(this.requestAt, scheduler.now + this.latency());
    tool.quietAt = Math.max(tool.quietAt, this.requestAt);
    const { loses } = this;
    return new Promise((resolve, reject) => {
      const giveUp = (): void => {
        tool.wasCutOff ||= this instanceof ServerConnection;
        const error = failed(this.errorCode, `${this.name} does not answer`);
        scheduler.after(loses ? TIMEOUT_MS : this.latency(), () => tool.deliver(() => reject(error)));
      };
      scheduler.at(this.requestAt, () => {
        if (loses === 'requests' || !this.isUp()) return giveUp();
        scheduler.log?.(`${this.name}: ${what}`);
        try {
          const reply = run();
          if (loses) giveUp();
          else this.reply(() => resolve(reply));
        } catch (error) {
          this.reply(() => reject(error as Error));
        }
      });
    });
  }

  reply(receive: () => void): void {
    const { scheduler, random } = this.tool.world;
    this.replyAt = Math.max(this.replyAt, scheduler.now + this.latency() + this.lagMs * random.next());
    scheduler.at(this.replyAt, () => this.tool.deliver(receive));
  }

  protected isUp(): boolean {
    return true;
  }

  private latency(): number {
    const { random, plan } = this.tool.world;
    return plan.latencyMs * random.between(0.1, 1);
  }
}

export class ServerConnection extends Connection {
  constructor(
    tool: Tool,
    readonly server: Server,
    isFeed = false,
  ) {
    const name = `${isFeed ? 'feed of ' : ''}${server.group.name}`;
    super(tool, name, isFeed ? tool.world.plan.feedLagMs : 0, isFeed ? 'feed-broken' : 'server-unreachable');
  }

  protected override isUp(): boolean {
    return this.server.isUp;
  }
}
