/** Each fault, as an act on the models. One that finds nothing to act on says so, and does not count. */
import type { Fault } from './plan.js';
import type { Change, Group } from './servers.js';
import type { ModelSwitch } from './switch.js';
import type { Connection, Tool } from './tool.js';

const SESSION_MS = 2000;

export interface Victim {
  readonly tool: Tool;
  readonly routes: ModelSwitch;
  /** The one on which the tool has just sent a request. */
  readonly connection: Connection;
}

export function inject(fault: Fault, { tool, routes, connection }: Victim): boolean {
  const { world } = tool;
  const { random, scheduler, checker, plan } = world;
  const group = random.pick(fault.includes('sink') ? world.targets : world.sources);
  const { master } = group;
  const before = new Map(master.data);
  // The slots under the lock are where a stray write does most harm.
  const slots = tool.locked.length > 0 && random.chance(0.8) ? tool.locked : world.slots;
  const replace = (how: 'failover' | 'reset', isLost: (change: Change) => boolean): Group['master'] => {
    checker.redisLost(master, before, how, master.replace(isLost));
    return group.master;
  };

  switch (fault) {
    case 'kill':
      tool.isAlive = false;
      return true;
    case 'freeze': {
      const freezeMs = random.pick([20, 400, 2 * SESSION_MS]);
      [tool.frozenUntil, tool.wasDelayed] = [Math.max(tool.frozenUntil, scheduler.now + freezeMs), true];
      if (freezeMs > SESSION_MS) scheduler.after(SESSION_MS, () => (tool.hasLostSession = true));
      return true;
    }
    case 'pause':
      tool.pausedUntil = scheduler.now + random.pick([50, 1500]);
      return true;
    case 'interrupt':
      tool.deliver(() => tool.stop.abort('SIGINT'));
      return true;
    case 'late message':
      connection.delay(random.pick(['requestAt', 'replyAt']), random.pick([20, 150, 700]));
      return true;
    case 'lost message':
      connection.loses ??= random.pick(['requests', 'replies']);
      return true;
    case 'broken feed': {
      const feeds = tool.connections.filter(({ name }) => name.startsWith('feed'));
      if (feeds.length > 0) random.pick(feeds).loses = 'requests';
      return feeds.length > 0;
    }
    case 'source failover':
    case 'sink failover':
      // The old master may go on answering the tool.
      master.isUp = random.chance(0.5);
      replace('failover', ({ replicatedAt }) => replicatedAt > scheduler.now);
      return true;
    case 'source restart':
    case 'sink restart': {
      const savedAt = random.pick([-1, random.between(0, scheduler.now), scheduler.now]);
      master.isUp = false;
      replace('reset', ({ at }) => at > savedAt).restarts++;
      return true;
    }
    case 'source flush':
    case 'sink flush':
      master.flush();
      checker.redisLost(master, before, 'reset');
      return true;
    case 'source eviction':
    case 'sink eviction': {
      const keys = master.keys();
      if (keys.length === 0) return false;
      master.evictions++;
      master.set(random.pick(keys), undefined, 'redis');
      checker.redisLost(master, before, 'eviction');
      return true;
    }
    case 'foreign push': {
      const proxy = random.pick(world.proxies);
      const locked = world.slots.filter((slot) => proxy.get(slot)?.isLocked);
      for (const slot of locked) {
        world.push(proxy, slot);
        scheduler.after(random.between(0, 4 * plan.latencyMs), () =>
          world.send([world.drawWrite(world.drawKey([slot]))], proxy),
        );
      }
      return locked.length > 0;
    }
    case 'half a commit':
      routes.failsHalfway = true;
      return false;
    case 'write on the source':
    case 'write on the sink': {
      const key = world.drawKey(slots);
      const isOnSink = fault === 'write on the sink';
      if (isOnSink && !world.switched.has(key.slot)) world.seen.add('spoilt copy');
      world.execute(isOnSink ? world.targetOf(key.slot) : world.sourceOf(key.slot), world.drawWrite(key));
      return true;
    }
    case 'cross-slot script': {
      const second = world.drawKey(slots);
      // The two keys were on one server before the transfer, and will be afterwards.
      const { slot } = second;
      const others = world.slots.filter(
        (each) =>
          each !== slot &&
          world.sourceOf(each) === world.sourceOf(slot) &&
          world.targetOf(each) === world.targetOf(slot),
      );
      if (others.length === 0) return false;
      world.seen.add('spoilt copy');
      world.send([world.drawWrite(world.drawKey(others)), world.drawWrite(second)]);
      return true;
    }
    case 'burst':
      for (let count = 0; count < 12; count++) world.send([world.drawWrite()]);
      return true;
  }
}
