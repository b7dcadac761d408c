/**
 * The settings that feeds change on a server. Each change is first recorded in a key on that server, so that any
 * command can put it back after a kill. A feed subscribes to a channel for each setting that it relies on, and a
 * setting is put back only when its channel has no subscriber. A subscription ends with its process.
 */
import { setTimeout as sleep } from 'node:timers/promises';
import type { RedisConnection } from '../../clients/redis.js';
import type { Remotes } from '../../clients/remotes.js';
import { asFields, asNumber, asText } from '../../clients/resp.js';
import { readInfo } from '../../clients/server-info.js';
import type { ServerInfo } from '../../clients/server-info.js';
import { forgetSettings, recordSettings } from '../../deletion/own-keys.js';
import { failed, messageOf } from '../../model/errors.js';
import { SETTINGS_KEY } from '../../model/keys.js';
import { allEnded } from '../../model/stop.js';

export const NOTIFICATIONS = 'notify-keyspace-events';
export const BACKLOG_SIZE = 'repl-backlog-size';
const BUFFER_LIMITS = 'client-output-buffer-limit';

/** By setting, gives the value that is needed in place of the present one. */
export type SettingOverrides = Readonly<Record<string, (value: string) => string>>;

/** A field of the record: the run id, since replicas get the record too, and the setting. */
interface Change {
  readonly field: string;
  readonly name: string;
  readonly before: string;
  readonly after: string;
}

/** The channel that a feed subscribes to while it puts settings back. */
const RESTORING = `${SETTINGS_KEY}:restoring`;
const POLL_MS = 20;
/** A master frees an unused backlog within three seconds, at a `repl-backlog-ttl` of one. */
const BACKLOG_FREED_MS = 5000;
/** A lower limit would cut a subscriber off at one large script. */
const MIN_BUFFER_BYTES = 1024 * 1024;

export class HeldSettings {
  /** The changes are kept here too, since a flush or an eviction can remove their record on the server. */
  private readonly changes = new Map<string, Change>();
  private subscriber: Promise<RedisConnection> | undefined;
  private readonly names = new Set<string>();

  constructor(
    private readonly remotes: Remotes,
    private readonly server: ServerInfo,
  ) {}

  /** Whether it holds a setting that some feed has changed. */
  get hasChanges(): boolean {
    return this.changes.size > 0;
  }

  /** Passes over a setting that the server does not have. */
  async hold(control: RedisConnection, overrides: SettingOverrides): Promise<void> {
    const names = Object.keys(overrides);
    for (const name of names) this.names.add(name);
    const subscriber = await (this.subscriber ??= this.remotes.connect(this.server.address));
    await subscriber.call(['subscribe', ...names.map(channelOf)]);
    // Whoever restores subscribes and then looks too, so at least one of the two sees the other.
    for (const deadline = Date.now() + BACKLOG_FREED_MS + this.remotes.timeoutMs; await isHeld(control, RESTORING);) {
      if (Date.now() > deadline) throw this.beingRestored();
      await sleep(POLL_MS);
    }
    // In this order: another feed records before it changes, so its change is never taken for the operator's value.
    const [values, recorded] = await Promise.all([readSettings(control, names), readRecord(control)]);
    const due: Change[] = [];
    for (const [name, value] of values) {
      const field = `${this.server.runId} ${name}`;
      const earlier = recorded.find((change) => change.field === field && isSameSetting(name, change.after, value));
      const change = { field, name, before: earlier?.before ?? value, after: overrides[name]?.(value) ?? value };
      if (change.after !== value) due.push(change);
      if (change.after !== value || earlier !== undefined) this.changes.set(name, change);
    }
    if (due.length === 0) return;
    await recordSettings(
      control,
      due.map(({ field, before, after }) => [field, JSON.stringify([before, after])]),
    );
    await allEnded(due.map(({ name, after }) => control.call(['CONFIG', 'SET', name, after])));
  }

  /** Puts back the settings that no other feed holds. */
  async release(): Promise<void> {
    const [subscribing, changes] = [this.subscriber, [...this.changes.values()]];
    this.subscriber = undefined;
    this.changes.clear();
    const subscriber = await subscribing?.catch(() => undefined);
    if (subscriber === undefined) return;
    // A connection that was only closed could still be counted.
    await subscriber.call(['unsubscribe', ...[...this.names].map(channelOf)]).catch(() => undefined);
    subscriber.close();
    if (changes.length > 0) await restore(this.remotes, this.server.address, changes);
  }

  private beingRestored(): Error {
    return failed('feed-broken', `another run hangs while it puts back the settings of server ${this.server.address}`, {
      hint: 'end that run, then try again',
    });
  }
}

export async function hasSettingsRecord(control: RedisConnection): Promise<boolean> {
  return (await readRecord(control)).length > 0;
}

/** Whether a live feed relies on a setting. */
export function isSettingHeld(control: RedisConnection, name: string): Promise<boolean> {
  return isHeld(control, channelOf(name));
}

/** The names of the settings that were changed for a feed which is gone. */
export async function readLeftSettings(control: RedisConnection, runId: string): Promise<string[]> {
  const left = await stillChanged(control, runId, await unheld(control, await readRecord(control)));
  return left.map(({ name }) => name);
}

/** Puts back what feeds that are gone have changed on a server, and gives the names of those settings. */
export function restoreSettings(remotes: Remotes, address: string): Promise<string[]> {
  return restore(remotes, address, []);
}

/** The warning for a failure of `release`. */
export function settingsLeft(error: unknown): string {
  return `${messageOf(error)}; to put back the settings that were changed to follow it: codis-admin check --fix`;
}

/** How many bytes a server can take before it evicts keys or refuses writes. */
export function freeMemoryOf({ maxMemory, usedMemory }: ServerInfo): number {
  return maxMemory === 0 ? Infinity : Math.max(0, maxMemory - usedMemory);
}

/**
 * A subscriber's unread messages count against `maxmemory`, so one that stalls must be cut off before keys are evicted.
 */
export function subscriberLimit(server: ServerInfo): SettingOverrides {
  const most = Math.max(MIN_BUFFER_BYTES, Math.floor(freeMemoryOf(server) / 2));
  const lower = (all: string, hard: string): string =>
    most === Infinity || (Number(hard) > 0 && Number(hard) <= most) ? all : `pubsub ${most}`;
  return { [BUFFER_LIMITS]: (limits) => limits.replace(/pubsub (\d+)/, lower) };
}

export async function readSettings(control: RedisConnection, names: readonly string[]): Promise<Map<string, string>> {
  const replies = await allEnded(names.map((name) => control.call(['CONFIG', 'GET', name])));
  return new Map(replies.flatMap((reply) => [...asFields(reply)]).map(([name, value]) => [name, asText(value)]));
}

/** The flags of `notify-keyspace-events`, with `A` spelled out. */
export function eventFlags(value: string): Set<string> {
  return new Set(value.replace('A', 'g$lshzxetd'));
}

function restore(remotes: Remotes, address: string, remembered: readonly Change[]): Promise<string[]> {
  return remotes.withConnection(address, (guard) =>
    remotes.withConnection(address, async (control) => {
      await guard.call(['subscribe', RESTORING]);
      const [recorded, server] = await Promise.all([readRecord(control), readInfo(control)]);
      const known = new Map([...remembered, ...recorded].map((change) => [change.field, change]));
      const free = await unheld(control, [...known.values()]);
      const due = await stillChanged(control, server.runId, free);
      const size = due.find(({ name }) => name === BACKLOG_SIZE);
      if (size !== undefined) await awaitRoomForBacklog(control, Number(size.before));
      await allEnded(due.map(({ name, before }) => control.call(['CONFIG', 'SET', name, before])));
      const fields = free.map(({ field }) => field).filter((field) => recorded.some((each) => each.field === field));
      if (server.isMaster && fields.length > 0) await forgetSettings(control, fields);
      return due.map(({ name }) => name);
    }),
  );
}

/**
 * A backlog that exists takes its new size at once. With a real replica attached, it would have had that size anyway.
 */
async function awaitRoomForBacklog(control: RedisConnection, bytes: number): Promise<void> {
  for (const deadline = Date.now() + BACKLOG_FREED_MS; ; await sleep(5 * POLL_MS)) {
    const server = await readInfo(control);
    const isUsed = server.replicas.length > 0 || !server.isMaster;
    if (isUsed || server.fields.get('repl_backlog_active') !== '1' || bytes <= freeMemoryOf(server) / 2) return;
    if (Date.now() < deadline) continue;
    throw failed('feed-broken', `server ${server.address} has no room for its ${BACKLOG_SIZE}`, {
      hint: 'codis-admin check',
    });
  }
}

async function readRecord(control: RedisConnection): Promise<Change[]> {
  return [...asFields(await control.call(['HGETALL', SETTINGS_KEY]))].flatMap(([field, value]) => {
    const [, before, after] = /^\["([^"]*)","([^"]*)"\]$/.exec(asText(value)) ?? [];
    // Any client can write the record, and must not get other settings changed that way.
    const [, name] =
      /^\w* (repl-(?:backlog|diskless-sync)[a-z-]*|notify-keyspace-events|client-output-buffer-limit)$/.exec(field) ??
      [];
    return name === undefined || before === undefined || after === undefined ? [] : [{ field, name, before, after }];
  });
}

async function unheld(control: RedisConnection, changes: readonly Change[]): Promise<Change[]> {
  const areHeld = await allEnded(changes.map(({ name }) => isHeld(control, channelOf(name))));
  return changes.filter((_, index) => !areHeld[index]);
}

/** Leaves out what a restart has undone, and what someone has set since. */
async function stillChanged(control: RedisConnection, runId: string, changes: readonly Change[]): Promise<Change[]> {
  const own = changes.filter(({ field, name }) => field === `${runId} ${name}`);
  const values = await readSettings(
    control,
    own.map(({ name }) => name),
  );
  return own.filter(({ name, after }) => isSameSetting(name, after, values.get(name) ?? ''));
}

async function isHeld(control: RedisConnection, channel: string): Promise<boolean> {
  return asNumber(asFields(await control.call(['PUBSUB', 'NUMSUB', channel])).get(channel)) > 0;
}

function channelOf(name: string): string {
  return `${SETTINGS_KEY}:${name}`;
}

/** A server gives the flags in its own order, and what `A` stands for depends on its version. */
export function isSameSetting(name: string, one: string, other: string): boolean {
  const spell = (value: string): string => [...eventFlags(value)].sort().join('').replace(/[td]/g, '');
  return name === NOTIFICATIONS ? spell(one) === spell(other) : one === other;
}
