/**
 * A dashboard's promotion waits for no replica, only logs it when a sentinel or the new master does not obey, and
 * unlocks on the old master when a proxy does not. So all that keeps writes safe is done here, before it is called:
 * 1. Every sentinel stops watching the group.
 * 2. The slots are locked, and the replica gets every write.
 * 3. The old master becomes a replica, and only then the new one a master. No route can lose a write from here on.
 * 4. The dashboard records the new master, and its push unlocks.
 */
import { describeSlots, withMaster } from '../model/change.js';
import type { ChangeOf } from '../model/change.js';
import { CodisError, failed, hasCode, messageOf } from '../model/errors.js';
import { shellWord } from '../model/shell.js';
import { allEnded, throwIfStopped } from '../model/stop.js';
import { masterOf, requireGroup, requireMaster, slotsInvolving, withGroup } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { infoIfAlive } from '../replication/links.js';
import {
  catchUp,
  catchUpIfBack,
  catchUpStateOf,
  mustCatchUp,
  reasonNotToAttach,
  waitForLowLag,
  waitingForBlockedProxies,
} from '../replication/promotion.js';
import { demote, detach, replicate } from '../replication/role.js';
import { sentinelsOf, unwatchForPromotion } from '../replication/sentinels.js';
import { pushSentinels, refuseFailovers } from '../routing/failovers.js';
import type { Router } from '../routing/router.js';
import { editMetadata, readTopology, routerFor } from './context.js';
import type { DashboardContext } from './context.js';
import { confirmLocked } from './routes.js';
import { confirmWatches } from './sentinel.js';

type Promotion = ChangeOf<'promote-server'>;

/** Returns the new master's run id, if it is known to have every write. */
export function switchOver(
  context: DashboardContext,
  topology: Topology,
  change: Promotion,
): Promise<string | undefined> {
  return new Switchover(context, topology, change).run();
}

/** Has the dashboard record a server that is a master already, and push its routes. */
export async function recordMaster(context: DashboardContext, group: number, server: string): Promise<void> {
  await editMetadata(
    context,
    (topology) => masterOf(topology, group) === server && requireGroup(topology, group).promoting.state === undefined,
    () => context.api.withLongTimeout.put('group/promote', [group, server]),
  );
}

class Switchover {
  private readonly master: string;
  private readonly slots: readonly number[];
  private readonly router: Router;
  private caughtUpRunId: string | undefined;
  private isLocked = false;
  /** These two are set before their command is sent, since one whose reply is lost may have been applied. */
  private isDemoted = false;
  private isDetached = false;

  constructor(
    private readonly context: DashboardContext,
    private readonly topology: Topology,
    private readonly change: Promotion,
  ) {
    this.master = requireMaster(topology, change.group);
    this.slots = slotsInvolving(topology, change.group);
    this.router = this.routerOf(topology);
  }

  async run(): Promise<string | undefined> {
    const { context, topology, change, master } = this;
    const { group, server } = change;
    const canCatchUp = server !== master && (await mustCatchUp(context, change, master));
    const isMasterDead = !canCatchUp && (await infoIfAlive(context, master)) === undefined;
    // A promotion that is resumed may have slots locked, so it neither waits nor stops.
    if (requireGroup(topology, group).promoting.state === undefined) {
      if (canCatchUp) await waitForLowLag(context, server, master);
      await refuseFailovers(context.remotes, topology, [group]);
      throwIfStopped(context.signal);
    }
    try {
      if (canCatchUp) {
        await this.stopSentinelsAndLock();
        this.caughtUpRunId = await catchUp(context, change, master);
      } else if (isMasterDead) {
        await waitingForBlockedProxies(context, master, () => this.stopSentinelsAndLock());
        this.caughtUpRunId = await catchUpIfBack(context, change, master);
      } else await this.stopSentinels();
      await (this.caughtUpRunId === undefined ? this.detachSuccessor() : this.swapRoles());
    } catch (error) {
      throw await this.rollBack(error);
    }
    await this.record();
    return this.caughtUpRunId;
  }

  private async stopSentinels(): Promise<void> {
    const { context, topology, change } = this;
    if (sentinelsOf(topology).length === 0) return;
    await unwatchForPromotion(context, topology, change);
    // A proxy drops any answer that it is still waiting for, which would switch it back to the old master.
    await allEnded(
      topology.proxies.map((proxy) => context.remotes.retrying(() => pushSentinels(context, topology, proxy))),
    );
  }

  private async stopSentinelsAndLock(): Promise<void> {
    await this.stopSentinels();
    this.isLocked = true;
    await this.router.lock(this.slots);
  }

  /**
   * An old master that cannot follow the new one keeps its data and its role, and the dashboard detaches the
   * replica.
   */
  private async swapRoles(): Promise<void> {
    const { context, master, change } = this;
    // If the dashboard is found dead here, nothing has changed yet. This read also finds any proxy that it has added.
    const now = await readTopology(context);
    const successor = await context.remotes.info(change.server);
    if (!(await reasonNotToAttach(context, { server: master, isOldMaster: true }, successor, 'caught-up'))) {
      this.isDemoted = true;
      await demote(context, master, change.server);
    }
    // Confirm the lock after the demotion, when no further write can reach the old master unseen.
    await confirmLocked(context, now, this.slots);
    if ((await catchUpStateOf(context, change.server, this.caughtUpRunId)) !== 'caught-up') {
      throw failed('replica-not-synced', `${change.server} has restarted`, { hint: 'run the command again' });
    }
    if (this.isDemoted) await this.detachSuccessor();
  }

  private async detachSuccessor(): Promise<void> {
    this.isDetached = true;
    await this.context.remotes.retrying(() => detach(this.context, this.change.server));
  }

  private async record(): Promise<void> {
    const { context } = this;
    const { group, server } = this.change;
    try {
      // A try that fails unlocks the slots, so another is safe only if the old master takes no writes.
      await (this.isDetached
        ? recordMaster(context, group, server)
        : context.api.withLongTimeout.put('group/promote', [group, server]));
    } catch (error) {
      const now = await readTopology(context).catch(() => undefined);
      const isRecorded = now !== undefined && masterOf(now, group) === server;
      // With no answer, the call may yet be applied. From `prepared` a dashboard only goes forward.
      const isRefused =
        hasCode(error, 'dashboard-error') &&
        now &&
        !isRecorded &&
        requireGroup(now, group).promoting.state !== 'prepared';
      if (isRefused && this.caughtUpRunId !== undefined) throw await this.rollBack(error, now);
      if (!isRecorded && !this.isDetached) throw this.leftLocked(error);
      await this.serveDirectly(now ?? this.topology).catch((cause: unknown) => {
        throw this.leftLocked(cause);
      });
      if (isRecorded && requireGroup(now, group).promoting.state === undefined) return;
      const state = `${server} is serving as the master of group ${group}, but the dashboard has not finished recording it`;
      throw this.failure(error, `${state}, and no sentinel watches it`, this.finishHint);
    }
  }

  /**
   * The sentinels are not told: a dashboard that heard of this master in mid-promotion would then promote the old one.
   */
  private async serveDirectly(known: Topology): Promise<void> {
    const { group, server } = this.change;
    const promoted = withGroup(withMaster(known, group, server), group, (record) => ({
      ...record,
      promoting: { state: 'finished' },
    }));
    await this.detachSuccessor();
    await this.unlock(this.routerOf(promoted));
  }

  /** Call only while no proxy has been routed to the new master. Returns the error to throw. */
  private async rollBack(cause: unknown, topology = this.topology): Promise<CodisError> {
    const { context, master } = this;
    const { group, server } = this.change;
    const hint = cause instanceof CodisError ? cause.hint : undefined;
    const failures: unknown[] = [];
    // Each is tried whatever became of the one before: a dead proxy must not leave the group unwatched.
    const attempt = (step: () => Promise<unknown>): Promise<unknown> =>
      step().catch((error: unknown) => failures.push(error));
    if (this.isDemoted) await attempt(() => context.remotes.retrying(() => detach(context, master)));
    // The old master is still a replica, so the promotion can only be finished, not rolled back.
    if (failures.length > 0) return this.leftLocked(cause);
    if (this.isLocked) await attempt(() => this.unlock(this.routerOf(topology)));
    if (this.isDemoted && this.isDetached) await attempt(() => replicate(context, topology, { group, server }));
    await attempt(() => confirmWatches(context, topology, { ifUnreachable: 'warn', reconfigure: false }));
    const state = `${master} is still the recorded master of group ${group}`;
    if (failures.length === 0) return this.failure(cause, state, hint ?? 'run the command again');
    return this.failure(cause, `${state}, but in turning back: ${messageOf(failures[0])}`, 'codis-admin check');
  }

  private unlock(router: Router): Promise<void> {
    return this.context.remotes.retrying(async () => {
      await router.push(this.slots);
      await router.verify(this.slots);
    });
  }

  /**
   * A split slot keeps the dashboard's method, since a route with the sync method is unsafe beside the dashboard's
   * async transfer.
   */
  private routerOf(topology: Topology): Router {
    const router = routerFor(this.context, topology);
    router.useMethod(this.slots, this.context.settings.migration.method);
    return router;
  }

  private get finishHint(): string {
    return `once the dashboard and every proxy answer: codis-admin server promote ${shellWord(this.change.server)}`;
  }

  private leftLocked(cause: unknown): CodisError {
    return this.failure(cause, `proxies may hold ${describeSlots(this.slots)} locked`, this.finishHint);
  }

  private failure(cause: unknown, state: string, hint: string): CodisError {
    const code = cause instanceof CodisError ? cause.code : 'promotion-failed';
    return failed(code, `${messageOf(cause)}; ${state}`, { hint, cause });
  }
}
