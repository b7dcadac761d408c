/** Gives many servers one value of a setting: all of them, or none. */
import { isDeepStrictEqual } from 'node:util';
import { isReplyError } from '../clients/redis.js';
import type { RedisConnection } from '../clients/redis.js';
import { Remotes } from '../clients/remotes.js';
import { readInfo } from '../clients/server-info.js';
import type { ServerInfo } from '../clients/server-info.js';
import { HIDDEN } from '../model/audit.js';
import type { Change } from '../model/change.js';
import { CodisError, failed, hasCode, messageOf, refused } from '../model/errors.js';
import { counted } from '../model/quantities.js';
import { bufferLimits, isSecretSetting, oldestName, settingNumber, shownValue } from '../model/server-settings.js';
import { command } from '../model/shell.js';
import { allEnded } from '../model/stop.js';
import { findServer, requireMaster } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';
import { follows, infoIfAlive } from '../replication/links.js';
import { refuseLoading } from '../replication/sync-safety.js';
import { mayHaveDroppedWrites } from '../routing/full-replica.js';
import { hasSettingsRecord, isSameSetting, isSettingHeld, readSettings } from '../transfer/feeds/settings.js';
import type { ServerSteps } from './context.js';
import { selectServers } from './server-selection.js';
import type { ServerSelection } from './server-selection.js';
import { hazardOf } from './setting-hazards.js';

export interface SettingRequest {
  readonly selection: ServerSelection;
  readonly name: string;
  readonly value: string;
  /** Also store it in each config file. */
  readonly rewrite: boolean;
  readonly force: boolean;
}

interface Target {
  readonly server: ServerInfo;
  readonly config: ReadonlyMap<string, string>;
  /** The setting's name as this server knows it. */
  readonly name: string;
  readonly before: string;
}

const BUFFER_LIMITS = 'client-output-buffer-limit';

export class SettingEdit implements ServerSteps {
  private targets: readonly Target[] = [];
  /** Logs in with the new password, for the servers that have it already. */
  private readonly withNewPassword: Remotes | undefined;

  constructor(
    private readonly cluster: Cluster,
    private readonly request: SettingRequest,
  ) {
    const { timeoutMs } = cluster.settings;
    if (request.name === 'requirepass') this.withNewPassword = new Remotes({ auth: request.value }, timeoutMs);
  }

  async plan(topology: Topology): Promise<Change[]> {
    const { selection, name, value, rewrite } = this.request;
    const selected = await selectServers(this.cluster, topology, selection);
    const all = await allEnded(selected.map(({ address }) => this.inspect(address)));
    const differing = all.filter(({ before }) => !holds(name, before, value));
    for (const target of differing) this.refuseHazard(target, all);
    // Replicas first: a value that does harm then shows it where no client writes.
    this.targets = (rewrite ? all : differing).toSorted(
      (a, b) => Number(a.server.isMaster) - Number(b.server.isMaster),
    );
    const servers = this.targets.map(({ server, before }) => ({
      address: server.address,
      before: shownValue(name, before),
    }));
    if (servers.length === 0) return [];
    const syncs = await this.planSyncs(topology, differing);
    return [{ kind: 'set-config', name, value: shownValue(name, value), servers, rewrite }, ...syncs];
  }

  /** Ignores signals, since to stop midway would leave the servers different. */
  async execute(): Promise<void> {
    const { value, rewrite } = this.request;
    const changed: Target[] = [];
    const rewritten = new Set<Target>();
    try {
      // Each is listed before its command is sent, since one whose reply is lost may have been applied.
      for (const target of this.targets) {
        changed.push(target);
        await this.set(target, value);
      }
      // No file is touched until every server has taken the value.
      for (const target of rewrite ? this.targets : []) {
        rewritten.add(target);
        await this.rewrite(target).catch((error: unknown) => {
          if (isReplyError(error)) rewritten.delete(target);
          throw error;
        });
      }
    } catch (error) {
      throw await this.rollBack(error, changed, rewritten);
    }
  }

  close(): void {
    this.withNewPassword?.close();
  }

  /** A replica that has been full is copied afresh once it has room, since nothing would show its gaps any more. */
  private async planSyncs(topology: Topology, targets: readonly Target[]): Promise<Change[]> {
    const { cluster } = this;
    const { name, value } = this.request;
    if (name !== 'maxmemory' && name !== 'maxmemory-policy') return [];
    const withValue = (server: ServerInfo): ServerInfo =>
      name === 'maxmemory'
        ? { ...server, maxMemory: settingNumber(value) }
        : { ...server, fields: new Map(server.fields).set('maxmemory_policy', value.toLowerCase()) };
    const syncs: Change[] = [];
    for (const { server } of targets.filter((target) => !target.server.isMaster)) {
      const group = findServer(topology, server.address)?.group.id;
      const master = group === undefined ? undefined : await infoIfAlive(cluster, requireMaster(topology, group));
      if (group === undefined || master === undefined || !(await follows(cluster, server, master.address))) continue;
      if (!mayHaveDroppedWrites(server, master) || mayHaveDroppedWrites(withValue(server), master)) continue;
      cluster.report.note(`${server.address} has been full and may lack writes, so it must be copied afresh`);
      syncs.push({ kind: 'sync-server', group, server: server.address, wait: true, force: true });
    }
    return syncs;
  }

  private async inspect(address: string): Promise<Target> {
    const connection = await this.connect(address);
    const server = await readInfo(connection);
    refuseLoading(server);
    const config = await readSettings(connection, ['*']).catch((error: unknown) => {
      if (!isReplyError(error)) throw error;
      throw refused('setting-refused', messageOf(error), { hint: 'allow CONFIG on it, or leave it out with --server' });
    });
    const name = [this.request.name, oldestName(this.request.name)].find((each) => config.has(each));
    if (name === undefined) {
      // The name is left out, since the value may have been given in its place.
      throw refused('setting-missing', `server ${address} (version ${server.version}) has no setting of that name`, {
        hint: `${command`server config get ${'*'} --server ${address}`}; or narrow it with --group or --server`,
      });
    }
    if (name === 'masterauth') refuseUnsendable(server, this.request.value);
    await refuseHeld(connection, name);
    if (this.request.rewrite) await refuseRewrite(connection, server);
    return { server, config, name, before: config.get(name) ?? '' };
  }

  private refuseHazard({ server, config, before }: Target, all: readonly Target[]): void {
    const { name, value, force } = this.request;
    const others = all.map((other) => other.server.address).filter((other) => other !== server.address);
    const harm = hazardOf(name, { server, config, value, before, others, auth: this.cluster.settings.auth });
    if (harm === undefined) return;
    const message = `${name} ${shownValue(name, value) || '""'} is unsafe on ${server.address}: ${harm}`;
    if (force) return this.cluster.report.warn(message);
    const hint = isSecretSetting(name)
      ? "to change the product's password, follow docs/runbooks/password.md, which adds --force"
      : 'choose another value, or add --force';
    throw refused('setting-unsafe', message, { hint });
  }

  /** Sets, and reads back. */
  private async set({ server: { address }, name }: Target, value: string): Promise<void> {
    const connection = await this.connect(address);
    const read = async (): Promise<string> => (await readSettings(connection, [name])).get(name) ?? '';
    if (holds(name, await read(), value)) return;
    await connection.call(['CONFIG', 'SET', name, name === BUFFER_LIMITS ? inBytes(value) : value]);
    // On Redis 3.2, a connection that needed no password until now is logged out.
    if (name === 'requirepass' && value !== '' && this.cluster.settings.user === undefined)
      await connection.call(['AUTH', value]);
    const now = await read();
    if (holds(name, now, value)) return;
    throw failed('setting-refused', `server ${address} has made ${name} ${shownValue(name, now)} of the value given`);
  }

  private async rewrite({ server }: Target): Promise<void> {
    await (await this.connect(server.address)).call(['CONFIG', 'REWRITE']);
  }

  /** Returns the error to throw. */
  private async rollBack(cause: unknown, changed: readonly Target[], rewritten: ReadonlySet<Target>): Promise<unknown> {
    const { name, value } = this.request;
    const stuck: string[] = [];
    for (const target of changed.toReversed()) {
      try {
        await this.set(target, target.before);
        if (rewritten.has(target)) await this.rewrite(target);
      } catch {
        stuck.push(`${target.server.address}, which had ${shownValue(name, target.before) || '""'}`);
      }
    }
    if (!(cause instanceof CodisError)) return cause;
    // A server's refusal quotes the value.
    const reason = isSecretSetting(name) && value !== '' ? cause.message.replaceAll(value, HIDDEN) : cause.message;
    const code = isReplyError(cause) ? 'setting-refused' : cause.code;
    const hint = command`server config get ${name}`;
    if (stuck.length > 0) {
      const state = `the old value is back on all but ${counted(stuck.length, 'server')}: ${stuck.join('; ')}`;
      return failed(code, `${reason}; ${state}`, { hint });
    }
    return failed(code, `${reason}; every server has its old value`, { hint });
  }

  private connect(address: string): Promise<RedisConnection> {
    return this.cluster.remotes.server(address).catch((error: unknown) => {
      if (this.withNewPassword === undefined || !hasCode(error, 'auth-failed')) throw error;
      return this.withNewPassword.server(address);
    });
  }
}

/** A feed would miss writes without its settings. It cannot run where Pub/Sub is forbidden. */
async function refuseHeld(connection: RedisConnection, name: string): Promise<void> {
  const isHeld = await isSettingHeld(connection, name).catch((error: unknown) => {
    if (!isReplyError(error)) throw error;
  });
  if (!isHeld) return;
  throw refused('setting-refused', `a running copy relies on the ${name} of ${connection.address}`, {
    hint: 'run the command again once it has ended; to see it: codis-admin move status',
  });
}

async function refuseRewrite(connection: RedisConnection, { address, fields }: ServerInfo): Promise<void> {
  if (!fields.get('config_file')) {
    throw refused('setting-refused', `server ${address} was started with no config file, so it has none to rewrite`, {
      hint: 'leave --rewrite out, and put the value where the server is started',
    });
  }
  if (!(await hasSettingsRecord(connection))) return;
  throw refused('setting-refused', `a move or cutover has changed settings of ${address}, which a rewrite would keep`, {
    hint: 'leave --rewrite out until it has ended; if it was killed: codis-admin check --fix',
  });
}

/** Redis 3.2 takes the units of a buffer limit and ignores them: 512mb becomes 512 bytes. */
function inBytes(limits: string): string {
  return limits.replace(/\b\d+[kmg]?b?\b/gi, (size) => `${settingNumber(size)}`);
}

/** Redis 3.2 sends its `masterauth` as an inline command, which these characters break. */
function refuseUnsendable({ address, version }: ServerInfo, masterauth: string): void {
  if (!version.startsWith('3.') || !/[\s'"]/.test(masterauth)) return;
  throw refused('setting-refused', `${address} cannot log in to a master with a space or a quote in the password`, {
    hint: 'choose another password',
  });
}

/** Whether what a server reports is the wanted value. It spells sizes in bytes, and all classes of a buffer limit. */
function holds(name: string, reported: string, wanted: string): boolean {
  if (reported === wanted) return true;
  if (isSecretSetting(name) || /(dir|file|filename|user)$/.test(name)) return false;
  if (name === 'notify-keyspace-events') return isSameSetting(name, reported, wanted);
  if (name === BUFFER_LIMITS) {
    const [has, needs] = [bufferLimits(reported), [...bufferLimits(wanted)]];
    return needs.length > 0 && needs.every(([kind, limit]) => isDeepStrictEqual(has.get(kind), limit));
  }
  const wordsOf = (value: string): unknown[] =>
    value
      .toLowerCase()
      .split(' ')
      .filter(Boolean)
      .map((word) => (Number.isNaN(settingNumber(word)) ? word : settingNumber(word)));
  return isDeepStrictEqual(wordsOf(reported), wordsOf(wanted));
}
