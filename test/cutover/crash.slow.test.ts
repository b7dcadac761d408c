/** Kills the switch and the undo at each of their effects, under traffic. The point after one is that before the next. */
import { expect, it } from 'vitest';
import { type Fault, runScripted } from '../crash/faults.js';
import { isSwitchReceipt, startRedis, succeeded } from '../support/index.js';
import { destinations, loadFirstDatabase, PATIENT, startCounters, startProduct } from './support.js';

const [cluster, target] = await Promise.all([
  startProduct({ servers: 'redis', proxies: 2, coordinator: 'zookeeper' }),
  startRedis(),
]);
await loadFirstDatabase(cluster, 100);

const OLD = cluster.servers.map(({ address }) => address).sort();
const RUN = ['cutover', 'run', target.address, '--switch', '--forward', target.address, ...PATIENT];
const UNDO = ['cutover', 'undo', '--discard-writes', '--yes'];
/** In order. The third is the point of no return. */
const SWITCH_EFFECTS = [
  /^push lock .* 0$/,
  /^push lock .* 1$/,
  /^store .*0=owned.*journal$/,
  /^push route .* 0$/,
  /^push route .* 1$/,
  /^store journal$/,
  /^store journal$/,
];
const UNDO_EFFECTS = 8;

const isOnRoutes = (effect: string) => /^(push|store) /.test(effect);

/** Injects the fault at the nth effect on the routes or the metadata, and gives that effect. */
async function stopAt(args: string[], nth: number, fault: Fault) {
  let [seen, reached] = [0, ''];
  const result = await runScripted(cluster, args, {
    fault: (effect) => isOnRoutes(effect) && seen++ === nth && Boolean((reached = effect)) && fault,
  });
  expect(reached, result.stderr).not.toBe('');
  return { ...result, reached };
}

/** No client may write to Codis while another writes to the target. */
async function expectOneTruth(): Promise<void> {
  const open = await destinations(cluster);
  expect(open.includes(target.address) && open.some((address) => OLD.includes(address)), String(open)).toBe(false);
}

async function reset(): Promise<void> {
  succeeded(await cluster.cli(...UNDO));
  await target.client().flushall();
  expect(await destinations(cluster)).toEqual(OLD);
}

const WAYS_ON = [RUN, ['check', '--fix', '--yes'], ['cutover', 'switch'], ['cutover', 'abort']];

it.for(SWITCH_EFFECTS.map((effect, nth) => ({ effect, nth })))(
  'a switch that is killed at $effect loses nothing',
  async ({ effect, nth }) => {
    const counters = startCounters(cluster);
    expect((await stopAt(RUN, nth, 'crash')).reached).toMatch(effect);
    await expectOneTruth();
    const isStored = nth > 2;
    expect((await cluster.topology()).journal.cutover !== undefined).toBe(isStored);

    // Whichever of these comes first frees the clients, on the right side.
    const wayOn = WAYS_ON[[0, 3, 1, 2, 1, 0, 2][nth]!]!;
    await cluster.cli(...wayOn);
    expect(await destinations(cluster)).toEqual(isStored || wayOn === RUN ? [target.address] : OLD);
    await counters.progress();
    succeeded(await cluster.cli(...RUN));
    await counters.progress();
    await counters.expectIn(target.client());
    expect((await target.client().keys('codis-admin:*')).map(isSwitchReceipt)).toEqual([true]);
    succeeded(await cluster.cli('check'));
    await reset();
  },
);

it.for([
  [1, 'lost-reply'],
  [2, 'lost-request'],
  [2, 'lost-reply'],
  [2, 'refusal'],
  [4, 'lost-request'],
  [5, 'lost-reply'],
  [6, 'lost-reply'],
] as const)('a switch whose effect %i ends in a %s leaves nobody waiting, and loses nothing', async ([nth, fault]) => {
  const counters = startCounters(cluster);
  const { code, stderr } = await stopAt(RUN, nth, fault);
  // A lost coordinator is ridden out.
  if (fault !== 'refusal' && (nth === 2 || nth >= 5)) expect(code, stderr).toBe(0);
  expect(await destinations(cluster), stderr).not.toContain('locked');
  await expectOneTruth();
  await counters.progress();
  succeeded(await cluster.cli(...RUN));
  await counters.expectIn(target.client());
  await reset();
});

it('an undo that discards, and is killed at each of its effects is finished by another', async () => {
  const topology = await cluster.topology();
  for (let nth = 0; nth < UNDO_EFFECTS; nth++) {
    succeeded(await cluster.cli(...RUN));
    expect((await stopAt(UNDO, nth, 'crash')).code).toBe(1);
    await expectOneTruth();
    await reset();
    expect(await cluster.topology()).toEqual(topology);
  }
});

it('an undo that is killed at each of its effects loses no write, and is finished by another', async () => {
  const topology = await cluster.topology();
  const undo = ['cutover', 'undo', '--yes', ...PATIENT];
  const counters = startCounters(cluster);
  const reached: string[] = [];
  // The first four are the look at the target under a lock. Each round cuts over to the same target again.
  for (const nth of [1, 5, 7, 8, 9, 10, 11, 12]) {
    succeeded(await cluster.cli(...RUN));
    await counters.progress();
    reached.push((await stopAt(undo, nth, 'crash')).reached.split(' ').slice(0, 2).join(' '));
    await expectOneTruth();
    succeeded(await cluster.cli(...undo));
    expect(await destinations(cluster)).toEqual(OLD);
    expect(await cluster.topology()).toEqual(topology);
  }
  expect(reached).toEqual(expect.arrayContaining(['push lock', 'store journal', 'push route']));
  await counters.expectIn(cluster.proxies[0]!.client());
});
