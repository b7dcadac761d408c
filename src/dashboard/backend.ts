/** Carries out changes through the HTTP API of a running dashboard. */
import pLimit from 'p-limit';
import { AdminApi } from '../clients/codis-api.js';
import { readDashboardMethod, readDashboardState, SERVE_OWNER } from '../clients/dashboard.js';
import { handleChange } from '../model/change.js';
import type { BackendKind, Change, ChangeOf } from '../model/change.js';
import { CodisError, refused } from '../model/errors.js';
import { withPaceChange } from '../model/run.js';
import type { ForwardMethod } from '../model/settings.js';
import type { Topology } from '../model/topology.js';
import type { Backend, ChangeControl } from '../product/backend.js';
import type { Cluster } from '../product/cluster.js';
import { Meter } from '../run/meter.js';
import type { Records } from '../zk-store/records.js';
import type { Store } from '../zk-store/store.js';
import { WITHOUT_DASHBOARD } from './context.js';
import type { CheckContext, Checks, DashboardContext, Steps } from './context.js';
import { freeCopiedSlots } from './copy.js';
import { groupChecks, groupSteps } from './group.js';
import { JournalLock, storeIfOwnedBy } from './journal-lock.js';
import { moveChecks, moveSteps, refuseKeyLimits } from './move.js';
import type { MoveState } from './move.js';
import { promotionChecks, promotionSteps } from './promotion.js';
import { proxyChecks, proxySteps } from './proxy.js';
import { setSlotActions } from './queue.js';
import { sentinelSteps } from './sentinel.js';
import { serverChecks, serverSteps } from './server.js';
import { slotSteps } from './slot.js';
import { askToStandBy, standBy } from './stand-by.js';

const productChecks: Checks<'remove-product'> = {
  'remove-product'({ api }, { product }) {
    const message = `product ${product} is locked by the dashboard at ${api.peer.address}`;
    throw new CodisError('locked', 'locked', message, { hint: WITHOUT_DASHBOARD });
  },
};

/** What a dashboard cannot do, or cannot do safely. These run after the checks that every change gets. */
const CHECKS: Partial<Checks<Change['kind']>> = {
  ...productChecks,
  ...groupChecks,
  ...serverChecks,
  ...promotionChecks,
  ...proxyChecks,
  ...moveChecks,
};

const nothing = (): Promise<void> => Promise.resolve();

const STEPS: Steps<Exclude<BackendKind, 'move-slots' | 'abort-moves'>> = {
  // A dashboard's product exists, and the checks refuse to remove or restore it.
  'create-product': nothing,
  'remove-product': nothing,
  'restore-metadata': nothing,
  'rebuild-metadata': nothing,
  // The drained mark is stored only in the journal.
  'set-drained': nothing,
  ...groupSteps,
  ...serverSteps,
  ...promotionSteps,
  ...slotSteps,
  ...proxySteps,
  ...sentinelSteps,
};

export async function dashboardBackend(context: Cluster, address: string, named: Store | undefined): Promise<Backend> {
  const { settings, remotes, report, signal } = context;
  const api = await AdminApi.open({ role: 'dashboard', address, timeoutMs: settings.timeoutMs });
  const product = api.model.product_name;
  if (settings.product !== undefined && settings.product !== product) {
    throw refused('wrong-product', `dashboard ${address} serves product ${product}, not ${settings.product}`, {
      hint: `give the address of the dashboard of ${settings.product}, or its coordinator`,
    });
  }
  report.note(`working through the dashboard at ${address}`);
  const given = await storeIfOwnedBy(context, api, named);
  const findStore = async (): Promise<Store | undefined> => (named ? given : context.storeOfDashboard(api));
  let method: Promise<ForwardMethod> | undefined;

  let toldToStop = false;

  async function contextFor({ pacing, meter, signal }: Omit<ChangeControl, 'checkAgain'>): Promise<DashboardContext> {
    const migration = { ...settings.migration, method: await (method ??= readDashboardMethod(api)) };
    const wasToldToStop = (): boolean => toldToStop;
    return { settings: { ...settings, migration }, remotes, report, signal, api, pacing, meter, wasToldToStop };
  }

  async function read(): Promise<Topology> {
    const reading = findStore().then((store) => store?.load(product));
    const [{ topology }, stored] = await Promise.all([readDashboardState(api), reading]);
    return stored === undefined ? topology : { ...topology, journal: stored.journal, corrupt: stored.corrupt };
  }

  async function records(): Promise<Records | undefined> {
    return (await findStore())?.records(product);
  }

  return {
    via: 'dashboard',
    product,
    read,
    records,
    findStore,
    async check(change, topology, pacing) {
      if (api.model.owner === SERVE_OWNER) refuseUnlessProxyChange(address, change);
      const hasJournal = (await findStore()) !== undefined;
      if (change.kind === 'set-drained' && change.drained && !hasJournal) {
        report.warn(
          `without its coordinator, group ${change.group} cannot be marked as drained, so a rebalance would refill it: ` +
            `remove the group, or give it --weight ${change.group}=0`,
        );
      }
      await checkDashboardSupport(
        { ...(await contextFor({ pacing, signal, meter: new Meter(report) })), topology, hasJournal },
        change,
      );
    },
    endPause: () => setSlotActions(api, 'on'),
    // The dashboard is the one writer.
    async edit({ caller, urgent }) {
      const store = await findStore();
      const endStandBy = urgent && store ? await askToStandBy(context, store.records(product), caller) : undefined;
      const journal = store && new JournalLock(context, store, product, caller);
      const state: MoveState = { journal, isDashboardMoving: false, standByEvents: 0 };
      const inTurn = pLimit(1);
      return {
        ...{ read, isBorrowing: false, hasLent: false },
        get writes() {
          return api.acceptedCalls + (journal?.writes ?? 0);
        },
        confirmLock: async () => (await journal?.take())?.confirmLock(),
        async freeLockedSlots() {
          if (journal === undefined) return;
          await freeCopiedSlots(await contextFor({ pacing: {}, signal, meter: new Meter(report) }), journal);
        },
        async execute(change, control) {
          // Write the journal first, since the dashboard may finish a move after this run has ended.
          await journal?.record(change);
          const step: Steps<BackendKind> = { ...STEPS, ...moveSteps(state, control.checkAgain) };
          return handleChange(step, await contextFor(control), change);
        },
        async onRequest(posted, run) {
          const { request } = posted;
          toldToStop ||= request.action === 'stop';
          if (request.action === 'pace' && state.isDashboardMoving) refuseKeyLimits(withPaceChange({}, request.pace));
          if (request.action !== 'lend') return;
          state.standByEvents++;
          await inTurn(standBy, context, posted, run).finally(() => state.standByEvents++);
        },
        release: async () => void (await Promise.all([endStandBy?.(), journal?.release()])),
      };
    },
  };
}

/** Runs before any step, since some steps lock slots on the proxies and rely on a real dashboard to unlock them. */
function refuseUnlessProxyChange(address: string, { kind }: Change): void {
  if (kind === 'add-proxy' || kind === 'remove-proxy') return;
  throw refused('not-a-dashboard', `${address} is codis-admin serve, which only adds and removes proxies`, {
    hint: 'name the coordinator in place of --dashboard: --zookeeper, --etcd, --filesystem or --config',
  });
}

async function checkDashboardSupport<Kind extends Change['kind']>(
  context: CheckContext,
  change: ChangeOf<Kind> & { kind: Kind },
): Promise<void> {
  await CHECKS[change.kind]?.(context, change);
}
