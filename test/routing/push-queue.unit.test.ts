import { setImmediate } from 'node:timers/promises';
import { expect, onTestFinished, test, vi } from 'vitest';
import { awaitFailovers, readFailoverState } from '../../src/routing/failovers.js';
import { PushQueue } from '../../src/routing/router.js';
import { topologyOf } from '../plan/topologies.js';

vi.mock('../../src/routing/failovers.js', { spy: true });

function gate() {
  let open!: () => void;
  return { opened: new Promise<void>((resolve) => (open = resolve)), open };
}

// Node ends a process over an unhandled rejection, before any slot is unlocked.
test('a lock lost while a held push waits behind another fails that push, and not the process', async () => {
  const [election, slowProxy, unhandled] = [gate(), gate(), vi.fn()];
  process.on('unhandledRejection', unhandled);
  onTestFinished(() => void process.off('unhandledRejection', unhandled));
  const undecided = new Set([1]);
  vi.mocked(readFailoverState).mockResolvedValue({ failovers: new Map(), undecided, underWay: undecided });
  vi.mocked(awaitFailovers).mockReturnValue(election.opened.then(() => new Map()));
  const confirmLock = vi.fn(async () => {});
  const queue = new PushQueue({} as any, { topology: topologyOf({ 1: '0', 2: '1' }), confirmLock });
  const fill = vi.fn(() => slowProxy.opened);

  const pushes = Promise.allSettled([0, 1].flatMap((slot) => queue.send([{ token: 'proxy' } as any], [slot], fill)));
  await expect.poll(() => fill.mock.calls).toHaveLength(1);
  confirmLock.mockClear().mockRejectedValue(new Error('the lock is lost'));
  election.open();
  await setImmediate();
  expect(confirmLock).toHaveBeenCalled();
  slowProxy.open();

  expect(await pushes).toMatchObject([{ reason: { message: 'the lock is lost' } }, { status: 'fulfilled' }]);
  expect(unhandled).not.toHaveBeenCalled();
});
