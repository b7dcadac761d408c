/**
 * Makes the call of a line in the original's syntax, and reads its effects back with the steps of the new commands.
 * The call comes first and as it is, so the dashboard refuses what it always has. What the original leaves to a later
 * line, such as a resync, is still left to it.
 */
import type { AdminApi } from '../clients/codis-api.js';
import type { Context } from '../clients/context.js';
import { readDashboardMethod } from '../clients/dashboard.js';
import { readProxyModel } from '../clients/proxy.js';
import { RemotesWithUnsignedReads } from '../clients/remotes.js';
import type { Remotes } from '../clients/remotes.js';
import { proxyState } from '../edit/proxy.js';
import { CodisError, failed, hasCode } from '../model/errors.js';
import { findGroup, findServer, masterOf, requireMaster, slotsInvolving } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { detachRemovedReplica } from '../replication/role.js';
import {
  onEachSentinel,
  resetWatches,
  sentinelsOf,
  UNREACHABLE_SENTINEL_HINT,
  unwatch,
} from '../replication/sentinels.js';
import { refuseFailovers } from '../routing/failovers.js';
import { Meter } from '../run/meter.js';
import { confirmMetadata, readTopology } from './context.js';
import type { DashboardContext } from './context.js';
import { refuseOldRoutes } from './legacy-checks.js';
import { confirmServing, stopProxy } from './proxy.js';
import { confirmRoutes, resyncGroup } from './routes.js';
import { releaseSentinel, sentinelSteps } from './sentinel.js';
import { forgetReplica } from './server.js';
import { isAssigned } from './slot.js';

export class Effects {
  private constructor(
    private readonly context: DashboardContext,
    /** Remotes that always send the password, with no fallback to unauthenticated reads. */
    private readonly authenticated: Remotes,
    private readonly call: () => Promise<unknown>,
    private readonly force: boolean,
  ) {}

  static async open(base: Context, api: AdminApi, call: () => Promise<unknown>, force: boolean): Promise<Effects> {
    const { report, signal } = base;
    const migration = { ...base.settings.migration, method: await readDashboardMethod(api) };
    const settings = { ...base.settings, migration };
    const remotes = new RemotesWithUnsignedReads(settings, settings.timeoutMs);
    const idle = { pacing: {}, meter: new Meter(report), wasToldToStop: (): boolean => false };
    return new Effects({ settings, remotes, report, signal, api, ...idle }, base.remotes, call, force);
  }

  close(): void {
    this.context.remotes.close();
  }

  /** The context, once it is known whether any server or proxy takes the password. */
  async probed(): Promise<DashboardContext> {
    const { groups, proxies } = await readTopology(this.context);
    const logins = [
      ...groups.flatMap(({ servers }) => servers.map(({ server }) => this.authenticated.server(server))),
      ...proxies.map((proxy) => this.authenticated.proxy(proxy).stats()),
    ];
    const isAccepted = logins.length === 0 || (await Promise.any(logins).catch(() => undefined)) !== undefined;
    return { ...this.context, lacksPassword: !isAccepted };
  }

  addGroup(group: number): Promise<void> {
    return this.apply((now) => findGroup(now, group) !== undefined);
  }

  removeGroup(group: number): Promise<void> {
    return this.apply(
      (now) => findGroup(now, group) === undefined,
      (now) => this.endWatches(now, group),
    );
  }

  async resyncGroup(group: number): Promise<void> {
    const { context } = this;
    // A dashboard pushes the master that it has recorded.
    if (!this.force) await refuseFailovers(context.remotes, await readTopology(context), [group]);
    await this.apply(
      (now) => findGroup(now, group)?.out_of_sync !== true,
      (now) => confirmRoutes(context, now, slotsInvolving(now, group)),
    );
  }

  addServer(group: number, server: string): Promise<void> {
    return this.apply((now) => findServer(now, server)?.group.id === group);
  }

  async removeServer(group: number, server: string): Promise<void> {
    const { context, force } = this;
    const tookReads = findServer(await readTopology(context), server)?.member.replica_group;
    await this.apply(
      (now) => findServer(now, server) === undefined,
      async (now) => {
        if (masterOf(now, group) === undefined) return this.endWatches(now, group);
        if (tookReads) await resyncGroup(context, group);
        if (sentinelsOf(now).length === 0) return;
        await detachRemovedReplica(context, server, requireMaster(now, group)).catch((error: unknown) => {
          if (!hasCode(error, 'auth-failed')) throw error;
          context.report.warn(`${error.message}, so it was not detached, and a sentinel may yet promote it`);
        });
        await forgetReplica(context, now, { group, server, force });
      },
    );
  }

  setReplicaReads(server: string, enabled: boolean): Promise<void> {
    return this.apply((now) => findServer(now, server)?.member.replica_group === enabled);
  }

  assignSlots(slots: readonly number[], group: number): Promise<void> {
    return this.apply(
      (now) => isAssigned(now, slots, group),
      (now) => confirmRoutes(this.context, now, slots),
    );
  }

  /** `name` is the proxy's admin address, or its token. */
  async bringOnline(name: string): Promise<void> {
    const { context } = this;
    const { api, remotes, settings } = context;
    if (!this.force) await refuseOldRoutes(context, api, name);
    await this.call();
    await this.readBack(async () => {
      const model = name.includes(':') && (await remotes.retrying(() => readProxyModel(name, settings.timeoutMs)));
      await confirmServing(context, model ? model.token : name);
    });
  }

  async removeProxy(token: string): Promise<void> {
    const { context } = this;
    const proxy = (await readTopology(context)).proxies.find((each) => each.token === token);
    await this.apply(
      (now) => now.proxies.every((each) => each.token !== token),
      async () => {
        // Forced, a dashboard forgets a proxy that it could not stop.
        if (proxy && (await proxyState(context, proxy)) === 'online') await stopProxy(context, proxy, false);
      },
    );
  }

  addSentinel(address: string): Promise<void> {
    return this.apply((now) => sentinelsOf(now).includes(address));
  }

  removeSentinel(address: string): Promise<void> {
    return this.apply(
      (now) => !sentinelsOf(now).includes(address),
      async (now) => {
        await releaseSentinel(this.context, address, this.force);
        await onEachSentinel(now, (other) => resetWatches(this.context, other, now.product));
      },
    );
  }

  /** The step makes the same call, and repairs the watches even when that fails. */
  async resyncSentinels(): Promise<void> {
    await sentinelSteps['resync-sentinels'](await this.probed(), { kind: 'resync-sentinels' });
  }

  /**
   * A sentinel that went on watching a group with no servers would take over its old master, wherever that
   * serves next.
   */
  private async endWatches(topology: Topology, group: number): Promise<void> {
    const [missed] = await onEachSentinel(topology, (each) => unwatch(this.context, each, topology.product, group));
    if (missed !== undefined) throw missed.withHint(UNREACHABLE_SENTINEL_HINT);
  }

  private async apply(isDone: (now: Topology) => boolean, confirm?: (now: Topology) => Promise<void>): Promise<void> {
    await this.call();
    const now = await confirmMetadata(this.context, isDone);
    if (confirm !== undefined) await this.readBack(() => confirm(now));
  }

  private async readBack(confirm: () => Promise<void>): Promise<void> {
    try {
      await confirm();
    } catch (error) {
      if (!(error instanceof CodisError) || error.kind === 'interrupted') throw error;
      const message = `the dashboard has made the change, but it is not confirmed: ${error.message}`;
      if (this.force && error.code.endsWith('-unreachable')) return this.context.report.warn(message);
      throw failed(error.code, message, { hint: error.hint, cause: error });
    }
  }
}
