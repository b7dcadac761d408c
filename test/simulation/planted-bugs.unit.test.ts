/** The simulation must catch each of these bugs, and name the rule that it breaks. */
import { setImmediate } from 'node:timers/promises';
import { expect, it } from 'vitest';
import { loadEngine } from './load-engine.js';
import type { Edit } from './load-engine.js';
import type { Plan } from './plan.js';
import { simulate } from './simulate.js';

const MOST_SEEDS = 2000;

interface Bug extends Edit {
  readonly rule: number;
  readonly name: string;
  /** The faults that bring it out, so that few seeds are needed. */
  readonly plan?: Partial<Plan>;
}

const under = (...faults: Plan['faults']): Partial<Plan> => ({ faults, mostFaults: 8 });

const BUGS: readonly Bug[] = [
  {
    ...{ rule: 1, name: 'purges a wave that did not switch', file: 'engine.ts', plan: under('foreign push') },
    from: 'if (reason === undefined) unpurged.push',
    to: 'unpurged.push',
  },
  {
    ...{ rule: 1, name: 'can be paused while slots are locked', file: 'follower.ts' },
    from: 'deadline === undefined ? () => this.throttle.checkpoint(signal) : undefined',
    to: '() => this.throttle.checkpoint(signal)',
  },
  {
    ...{ rule: 1, name: 'holds a lock for as long as its work takes', file: 'switch-wave.ts' },
    plan: under('late message'),
    from: 'Promise.race([work, timeout])',
    to: 'work',
  },
  {
    ...{ rule: 2, name: 'does not look for keys that only the sink has', file: 'followers.ts', plan: under('burst') },
    from: 'await this.followWhile(() => this.findExtras(slots));',
    to: '',
  },
  {
    ...{ rule: 2, name: 'ends an export without its last writes', file: 'engine.ts' },
    plan: { use: 'import or export', load: 0.5 },
    from: "wave === 'end' && (await followers.copyLastWrites())",
    to: "wave === 'end'",
  },
  {
    ...{ rule: 2, name: 'drops the written keys that overflow', file: 'copy-state.ts', plan: under('burst') },
    from: "this.set([slot], 'stale');",
    to: 'keys.take(slot);',
  },
  {
    ...{ rule: 3, name: 'commits though a proxy was unlocked', file: 'switch-wave.ts', plan: under('foreign push') },
    from: 'if (objection !== undefined) return objection;',
    to: '',
  },
  {
    ...{ rule: 3, name: 'ignores a write between the last barrier and the commit', file: 'copy-state.ts' },
    plan: { use: 'cutover', ...under('foreign push') },
    from: 'this.dirty.moveTo(this.late, slots);',
    to: '',
  },
  {
    ...{ rule: 3, name: 'carries a late write over a newer one', file: 'late-writes.ts' },
    plan: { load: 0.5, ...under('foreign push', 'write on the source') },
    from: '!state.unverified.has(slotOfKey(key), key, database)',
    to: 'true',
  },
  {
    ...{ rule: 4, name: 'purges a key that was written after the switch', file: 'purge.ts' },
    plan: under('write on the source'),
    from: 'return this.detectors.some((detector) => detector.isWritten(key));',
    to: 'return false;',
  },
  {
    ...{ rule: 4, name: 'takes a flushed source for deletions', file: 'follower.ts' },
    plan: { load: 0.5, ...under('source flush') },
    from: 'await this.barrier();\n    await this.transfer.sink.remove(',
    to: 'await this.transfer.sink.remove(',
  },
  {
    ...{ rule: 4, name: 'asks only before the purge whether a keeper is sound', file: 'purge.ts' },
    plan: { use: 'move by waves', ...under('sink eviction') },
    from: 'await refuseLastCopies(context, scope);',
    to: `await refuseLastCopies(context, scope);
      scope = { ...scope, keepers: scope.keepers.map((each) => ({ ...each, trust: async () => ({ level: 'proven' }) })) };`,
  },
  {
    ...{ rule: 5, name: 'switches before the replicas have the keys', file: 'switch-wave.ts' },
    plan: { replicaLagMs: 150 },
    from: 'if (!isReplicated) return',
    to: 'if (false) return',
  },
  {
    ...{ rule: 5, name: 'ends well though the sink was flushed just before the commit', file: 'switch-wave.ts' },
    plan: { use: 'cutover', ...under('sink flush') },
    from: 'if (switcher.release === undefined && !isCarried) await sink.confirmIntact(wave.slots);',
    to: '',
  },
];

it.for(BUGS)('catches, by rule $rule, an engine that $name', async (bug) => {
  const engine = await loadEngine(bug);
  const sound = await loadEngine({ ...bug, to: bug.from });
  for (let seed = 1; seed <= MOST_SEEDS; seed++) {
    const { violation } = await simulate(engine, seed, { plan: bug.plan });
    if (violation?.startsWith(`rule ${bug.rule}:`)) {
      return expect((await simulate(sound, seed, { plan: bug.plan })).violation).toBeUndefined();
    }
    await setImmediate();
  }
  expect.fail(`none of ${MOST_SEEDS} seeds caught it`);
});

it('refuses to plant a bug whose text has gone', async () => {
  await expect(loadEngine({ file: 'engine.ts', from: 'no such text', to: '' })).rejects.toThrow('must have this text');
});
