/** What befalls the real process, or ZooKeeper, at the worst moment: a relay holds back one exchange between them. */
import { afterEach, describe, expect, it } from 'vitest';
import { startRelay, startTraffic, startZooKeeper, succeeded, waitFor, type CliProcess } from '../support/index.js';
import { RESUME, SLOTS, Stage } from './stage.js';

const zooKeeper = await startZooKeeper();

describe.each([
  { mover: 'codis semi-async', writtenUnderLock: '"prepared"' },
  { mover: 'stock', writtenUnderLock: '"finished"' },
] as const)('$mover', async ({ mover, writtenUnderLock }) => {
  const relay = await startRelay(zooKeeper.address);
  const stage = await Stage.start(mover, { coordinator: { kind: 'zookeeper', address: relay.address } });
  const spawnMove = (...flags: string[]) => stage.cluster.spawn(...stage.withFlags(stage.move), ...flags);
  const expectMoved = () => stage.expectAtRest(SLOTS.map(() => stage.target));
  afterEach(() => relay.intercept());

  /** Starts a move, and holds the write that it makes with the first wave locked, or the reply to it. */
  async function spawnAndHold(held: 'client' | 'server' = 'client'): Promise<CliProcess> {
    let writer: number | undefined;
    let holding = false;
    relay.intercept(({ from, text, connection }) => {
      if (from === 'client' && text.includes(writtenUnderLock)) writer ??= connection;
      if (holding || connection !== writer || from !== held) return 'pass';
      holding = true;
      return 'hold';
    });
    const run = spawnMove();
    await waitFor(() => holding);
    expect(await stage.lockedSlots()).toEqual([0, 1]);
    return run;
  }

  it.for([
    ['SIGINT', 130],
    ['SIGTERM', 143],
  ] as const)('%s with a wave locked unlocks it, and says how to go on', async ([signal, code]) => {
    const run = await spawnAndHold();
    run.kill(signal);
    relay.release();

    const result = await run.done;

    expect(result.code).toBe(code);
    expect(result.stderr).toContain(`stopped by ${signal}`);
    expect(result.stderr).toMatch(/slot-migrate --resume.*slot-migrate --abort/);
    expect(await stage.lockedSlots()).toEqual([]);
    await stage.serveClients();
    await stage.finishWith(RESUME);
  });

  it('a second signal exits at once, and the next run unlocks', async () => {
    const run = await spawnAndHold();
    // Signals of one kind that are sent together count as one.
    const impatience = setInterval(() => run.kill('SIGINT'), 50);
    const { code } = await run.done;
    clearInterval(impatience);

    expect(code).toBe(130);
    expect(await stage.lockedSlots()).toEqual([0, 1]);
    await stage.finishWith(stage.move);
    relay.release();
  });

  it.for(['client', 'server'] as const)(
    'rides out a ZooKeeper restart with a wave locked, %s unheard',
    async (held) => {
      const traffic = startTraffic(stage.cluster.proxies, { slots: SLOTS, clients: 2, pauseMs: 10 });
      const run = await spawnAndHold(held);
      await zooKeeper.kill();
      relay.cutAll();
      relay.release();
      await run.waitForStderr(/reconnecting/);
      await zooKeeper.restart();

      succeeded(await run.done);

      expect(await traffic.stop()).toMatchObject({ wrong: [], errors: [] });
      await expectMoved();
    },
  );

  it('a signal while ZooKeeper is down waits until the wave is unlocked', async () => {
    const run = await spawnAndHold('server');
    await relay.stop();
    relay.release();
    await run.waitForStderr(/reconnecting/);
    run.kill('SIGTERM');
    await relay.restart();

    expect((await run.done).code).toBe(143);
    expect(await stage.lockedSlots()).toEqual([]);
    await stage.finishWith(RESUME);
  });

  it('a run that wakes to an old word that it holds the lock pushes nothing stale', async () => {
    // After the write under the lock, the next answer confirms the product's lock for the push that unlocks.
    const run = await spawnAndHold('server');
    let frozen = false;
    relay.intercept(({ from, data }) => {
      // A ping and its answer are shorter.
      if (frozen || from !== 'server' || data.length <= 20) return;
      run.kill('SIGSTOP');
      frozen = true;
    });
    relay.release();
    await waitFor(() => frozen);
    // This waits for the frozen run's session to expire.
    succeeded(await stage.cluster.cli(...stage.withFlags(['slot-migrate', '--abort']), '--lock-timeout', '60s'));
    const routesOf = () => Promise.all(stage.cluster.proxies.map(async (proxy) => (await proxy.routes()).slice(0, 3)));
    const routes = await routesOf();
    // With ZooKeeper out of reach, a stale push could not be put right before it is seen.
    await relay.stop();

    run.kill('SIGCONT');
    await run.waitForStderr(/reconnecting/);
    const routesOnWaking = await routesOf();
    await relay.restart();
    const result = await run.done;

    expect(routesOnWaking).toEqual(routes);
    expect(result).toMatchObject({ code: 1, stderr: expect.stringContaining('another run has aborted the move') });
    await stage.expectAtRest(SLOTS.map(() => stage.source));
  });

  it('of two runs, the second exits 4, or waits and finds nothing to do', async () => {
    const first = await spawnAndHold();
    const patient = spawnMove('--json', '--lock-timeout', '60s');
    const hasty = await stage.cluster.cli(...stage.move, '--lock-timeout', '0s');
    await patient.waitForStderr(/waiting for the lock/);
    relay.release();

    expect(hasty).toMatchObject({ code: 4, stderr: expect.stringContaining(`pid ${first.pid}`) });
    succeeded(await first.done);
    expect(succeeded(await patient.done).json).toMatchObject({ changed: false });
    await expectMoved();
  });

  it('of two runs that start at once, one does the work', async () => {
    const runs = [0, 1].map(() => spawnMove('--json', '--lock-timeout', '60s').done);

    const changed = (await Promise.all(runs)).map((result) => succeeded(result).json.changed);

    expect(changed.sort()).toEqual([false, true]);
    await expectMoved();
  });
});
