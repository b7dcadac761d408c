/** Carries out changes in the coordinator itself, when no dashboard runs. */
import { setTimeout } from 'node:timers/promises';
import { endLeftoverTransfers } from '../../migrate/codis/in-flight.js';
import type { Context, WriteContext } from '../../live/context.js';
import { Meter } from '../../live/meter.js';
import { Steering } from '../../live/steering.js';
import { rejoin } from '../../migrate/rejoin.js';
import { Router } from '../../live/router.js';
import type { Change, ChangeOf } from '../../model/change.js';
import { failed, hasCode, messageOf } from '../../model/errors.js';
import type { MoveTotals } from '../../model/progress.js';
import { formatDuration } from '../../model/quantities.js';
import type { Pacing } from '../../model/settings.js';
import type { Topology } from '../../model/topology.js';
import type { Store, Writer } from '../../zk-store/store.js';
import type { Backend } from '../backend.js';
import { takeLock } from '../lock/take.js';
import type { Steps } from './context.js';
import { groupSteps } from './group.js';
import { productSteps } from './product.js';
import { promotionSteps } from './promotion.js';
import { proxySteps } from './proxy.js';
import { sentinelSteps } from './sentinel.js';
import { serverSteps } from './server.js';
import { slotSteps } from './slot.js';

const STEPS: Steps<Change['kind']> = {
  ...productSteps,
  ...groupSteps,
  ...serverSteps,
  ...promotionSteps,
  ...sentinelSteps,
  ...slotSteps,
  ...proxySteps,
};

/** How many times `--timeout` to wait for a lost coordinator: a minute by default, far longer than an election. */
const RECOVERY_TIMEOUTS = 12;
const RECOVERY_RETRY_MS = 200;
const MOST_RECOVERIES = 10;

export function directBackend(context: Context, store: Store, product: string): Backend {
  return {
    via: 'coordinator',
    product,
    read: () => store.load(product),
    records: () => Promise.resolve(store.records(product)),
    async edit(pacing) {
      const writer = await takeLock(context, store, product);
      return {
        read: () => Promise.resolve(writer.exists ? writer.topology : undefined),
        carryOut: (change) => carryOut(context, writer, pacing, change),
        release: () => writer.release(),
      };
    },
  };
}

/** A proxy's lock never expires, so to exit when the coordinator is lost would turn an election into an outage. */
async function carryOut<Kind extends Change['kind']>(
  context: Context,
  writer: Writer,
  pacing: Pacing,
  change: ChangeOf<Kind> & { kind: Kind },
): Promise<MoveTotals | void> {
  const { settings, remotes, report, signal } = context;
  const meter = new Meter(report, new Steering(pacing));
  let beforeLoss: Topology | undefined;
  for (let recoveries = 0; ; recoveries++) {
    // A new router each time: while the lock was not ours, someone else may have pushed.
    const router = new Router(context, writer);
    const writeContext: WriteContext = { settings, remotes, report, signal, writer, router, pacing, meter };
    try {
      if (!movesSlots(change)) await endLeftoverTransfers(writeContext);
      else if (beforeLoss !== undefined) await rejoin(writeContext, change, beforeLoss);
      beforeLoss = undefined;
      return await STEPS[change.kind](writeContext, change);
    } catch (error) {
      if (!hasCode(error, 'coordinator-lost') || recoveries === MOST_RECOVERIES) throw error;
      report.warn(`${error.message}; reconnecting`);
      beforeLoss ??= writer.topology;
      await recover(writer, settings.timeoutMs * RECOVERY_TIMEOUTS);
    }
  }
}

function movesSlots(change: Change): change is ChangeOf<'move-slots' | 'abort-moves'> {
  return change.kind === 'move-slots' || change.kind === 'abort-moves';
}

/** Ignores signals, since slots may be locked. */
async function recover(writer: Writer, patienceMs: number): Promise<void> {
  const deadline = Date.now() + patienceMs;
  for (;;) {
    let obstacle = 'someone else has taken the lock';
    try {
      if (await writer.recover()) return;
    } catch (error) {
      if (!hasCode(error, 'coordinator-lost')) throw error;
      obstacle = messageOf(error);
    }
    if (Date.now() >= deadline) {
      const message = `gave up after ${formatDuration(patienceMs)}: ${obstacle}; proxies may hold slots locked`;
      throw failed('coordinator-lost', message, { hint: 'run the command again as soon as the coordinator is back' });
    }
    await setTimeout(RECOVERY_RETRY_MS);
  }
}
