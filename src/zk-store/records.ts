/**
 * This tool's own records of a product: runs, requests to them, and the history. They are outside `/codis3`, where a
 * dashboard, a dump or an earlier release would take them for the product's metadata. None needs the product's lock.
 */
import { randomBytes } from 'node:crypto';
import * as v from 'valibot';
import { MAX_HISTORY_ENTRIES } from '../model/audit.js';
import type { HistoryEntry } from '../model/audit.js';
import type { KnownTargets, Retirement } from '../model/cutover.js';
import type { ErrorCode } from '../model/error-codes.js';
import type { RestartRecord } from '../model/restart.js';
import { isLive, RUN_NAMES } from '../model/run.js';
import type { PostedRequest, RunAnswer, RunKind, RunRecord } from '../model/run.js';
import { SLOT_COUNT } from '../model/slots.js';
import { LOCK_LIFETIME_MS } from './client.js';
import type { Client } from './client.js';
import { newLockNode, parseLockNode } from './lock-node.js';
import { recordsPath } from './paths.js';

type WithClient = <T>(read: (client: Client) => Promise<T>) => Promise<T>;

/** Ids sort by time. */
export function newRecordId(): string {
  const microseconds = Date.now() * 1000 + (Math.floor(performance.now() * 1000) % 1000);
  lastIdTime = Math.max(lastIdTime + 1, microseconds);
  return `${lastIdTime}-${randomBytes(4).toString('hex')}`;
}
let lastIdTime = 0;

export class Records {
  private readonly root: string;
  /** By run id, the nodes that show that this process's runs are alive. They are ephemeral, like a lock. */
  private readonly livenessNodes = new Map<string, { client: Client; data: Buffer }>();

  /** Every call here may be repeated, so `withClient` may try it again on a new connection. */
  constructor(
    private readonly withClient: WithClient,
    readonly product: string,
  ) {
    this.root = recordsPath(product);
  }

  /** Newest first. A run whose process is gone reads as `interrupted`, or as `stopped` if it was paused. */
  readRuns(): Promise<RunRecord[]> {
    return this.withClient(async (client) => {
      const nodes = await client.readChildren(`${this.root}/runs`);
      const runs = [...nodes.values()].flatMap(({ data }) => decode(Run, data));
      const seen = await Promise.all(runs.map((run) => this.withLiveness(client, run)));
      return seen.sort((a, b) => (a.id < b.id ? 1 : -1));
    });
  }

  writeRun(run: RunRecord): Promise<void> {
    return this.put(`runs/${run.id}`, run);
  }

  removeRun(id: string): Promise<void> {
    return this.remove(`runs/${id}`);
  }

  /**
   * Call it before a run's first record, and now and then afterwards: the liveness node is deleted when the connection
   * is lost.
   */
  markAlive(id: string): Promise<void> {
    const path = `${this.root}/alive/${id}`;
    return this.withClient(async (client) => {
      const liveness = this.livenessNodes.get(id);
      if (liveness?.client === client && (await client.read(path)) !== undefined) return;
      if (liveness !== undefined) await client.removeLock(path, liveness.data);
      const data = liveness?.data ?? newLockNode(this.product);
      this.livenessNodes.set(id, { client, data });
      await client.createLock(path, data);
    });
  }

  /** Removes the liveness node of a run of this process. */
  async markEnded(id: string): Promise<void> {
    const liveness = this.livenessNodes.get(id);
    this.livenessNodes.delete(id);
    if (liveness !== undefined)
      await this.withClient((client) => client.removeLock(`${this.root}/alive/${id}`, liveness.data));
  }

  /** Removes all that an ended run has left: its record, its liveness node, and the requests to it. */
  async forgetRun(id: string): Promise<void> {
    const requests = (await this.readRequests()).filter(({ run }) => run === id);
    const withdrawals = requests.map((request) => this.withdraw(request.id));
    await Promise.all([this.removeRun(id), this.remove(`alive/${id}`), ...withdrawals]);
  }

  /** For a product that is gone; its history stays. Never throws: a record whose slots are gone means nothing. */
  async forgetRuns(): Promise<void> {
    await Promise.allSettled(['runs', 'alive', 'requests', 'answers', 'restarts'].map((name) => this.remove(name)));
  }

  post(request: PostedRequest): Promise<void> {
    return this.put(`requests/${request.id}`, request);
  }

  /** Oldest first. */
  async readRequests(): Promise<PostedRequest[]> {
    const nodes = await this.withClient((client) => client.readChildren(`${this.root}/requests`));
    return [...nodes.values()].flatMap(({ data }) => decode(Request, data)).sort((a, b) => (a.id < b.id ? -1 : 1));
  }

  answer(id: string, answer: RunAnswer): Promise<void> {
    return this.put(`answers/${id}`, answer);
  }

  async readAnswer(id: string): Promise<RunAnswer | undefined> {
    return decode(Answer, (await this.withClient((client) => client.read(`${this.root}/answers/${id}`)))?.data)[0];
  }

  /** Removes a request and its answer. */
  async withdraw(id: string): Promise<void> {
    await Promise.all([this.remove(`requests/${id}`), this.remove(`answers/${id}`)]);
  }

  /** Newest first. */
  async readHistory(): Promise<HistoryEntry[]> {
    const nodes = await this.withClient((client) => client.readChildren(`${this.root}/history`));
    return [...nodes].sort(([a], [b]) => (a < b ? 1 : -1)).flatMap(([, { data }]) => decode(Entry, data));
  }

  /** An entry has a node to itself, so writers never collide. Writing an id again replaces its entry. */
  writeHistory(id: string, entry: HistoryEntry): Promise<void> {
    return this.put(`history/${id}`, entry);
  }

  async trimHistory(): Promise<void> {
    const ids = (await this.withClient((client) => client.list(`${this.root}/history`))) ?? [];
    for (const id of ids.sort().slice(0, -MAX_HISTORY_ENTRIES)) await this.remove(`history/${id}`);
  }

  async readRetirement(): Promise<Retirement | undefined> {
    return decode(Retired, (await this.withClient((client) => client.read(`${this.root}/cutover`)))?.data)[0];
  }

  /** Undefined removes it. */
  writeRetirement(retirement: Retirement | undefined): Promise<void> {
    return retirement === undefined ? this.remove('cutover') : this.put('cutover', retirement);
  }

  async readTargets(): Promise<KnownTargets | undefined> {
    return decode(Targets, (await this.withClient((client) => client.read(`${this.root}/targets`)))?.data)[0];
  }

  writeTargets(targets: KnownTargets): Promise<void> {
    return this.put('targets', targets);
  }

  async readRestarts(): Promise<RestartRecord | undefined> {
    return decode(Restarts, (await this.withClient((client) => client.read(`${this.root}/restarts`)))?.data)[0];
  }

  /** Undefined removes it. */
  writeRestarts(record: RestartRecord | undefined): Promise<void> {
    return record === undefined ? this.remove('restarts') : this.put('restarts', record);
  }

  private async withLiveness(client: Client, run: RunRecord): Promise<RunRecord> {
    if (!isLive(run)) return run;
    const liveness = await client.read(`${this.root}/alive/${run.id}`);
    // A file does not expire, so only the record's age can show that a process is frozen, or has died on another host.
    const isStale = !client.locksLapse && Date.now() - Date.parse(run.updatedAt) > LOCK_LIFETIME_MS;
    if (liveness !== undefined && !isStale && parseLockNode(liveness.data, client.locksLapse).alive !== false)
      return run;
    return { ...run, state: run.state === 'paused' ? 'stopped' : 'interrupted', lending: false };
  }

  private put(name: string, record: object): Promise<void> {
    return this.withClient((client) => client.put(`${this.root}/${name}`, encode(record)));
  }

  private remove(name: string): Promise<void> {
    return this.withClient((client) => client.removeTree(`${this.root}/${name}`));
  }
}

/** The version of the stored formats below. */
const VERSION = 1;

const count = v.pipe(v.number(), v.minValue(0));
const positive = v.pipe(v.number(), v.integer(), v.minValue(1));
const fields = v.record(v.string(), v.unknown());
const Caller = v.object({ user: v.string(), host: v.string(), command: v.string(), reason: v.nullable(v.string()) });

const Progress = v.pipe(
  v.object({
    phase: v.picklist(['copy', 'move', 'clean', 'follow', 'verify', 'scan', 'delete', 'expire', 'done']),
    percent: v.optional(v.pipe(count, v.maxValue(100))),
    slotsDone: count,
    slotsTotal: count,
    keysDone: count,
    keysTotal: count,
    keysCompared: v.nullish(count, null),
    keysPurged: v.nullish(count, null),
    elapsedMs: count,
    keysPerSecond: count,
    remainingMs: v.nullable(count),
    waiting: v.nullable(v.picklist(['paused', 'between-waves', 'lending'])),
  }),
  // Earlier releases stored no percent.
  v.transform((stored) => {
    const bySlots = Math.min(99, Math.floor((100 * stored.slotsDone) / Math.max(1, stored.slotsTotal)));
    return { ...stored, percent: stored.percent ?? bySlots };
  }),
);

const Run: v.GenericSchema<unknown, RunRecord> = v.object({
  ...Caller.entries,
  id: v.pipe(v.string(), v.regex(/^[\w-]+$/)),
  kind: v.picklist(Object.keys(RUN_NAMES) as RunKind[]),
  state: v.picklist(['running', 'paused', 'stopped', 'interrupted']),
  pid: v.number(),
  startedAt: v.string(),
  updatedAt: v.string(),
  pace: v.partial(
    v.object({
      batch: positive,
      pauseMs: count,
      rate: positive,
      parallel: positive,
      method: v.picklist(['auto', 'copy', 'sync', 'semi-async']),
      maxLatencyMs: count,
      allowEviction: v.boolean(),
      allowCrossSlot: v.boolean(),
    }),
  ),
  progress: Progress,
  moves: v.array(v.object({ source: count, target: count, slots: v.array(v.pipe(count, v.ltValue(SLOT_COUNT))) })),
  lending: v.boolean(),
  heldBy: v.nullable(Caller),
  detail: fields,
});

const PaceChange = v.object({
  rate: v.nullish(positive),
  batch: v.nullish(positive),
  pauseMs: v.nullish(count),
  maxLatencyMs: v.nullish(count),
});

const Request: v.GenericSchema<unknown, PostedRequest> = v.object({
  id: v.pipe(v.string(), v.regex(/^[\w-]+$/)),
  run: v.string(),
  by: Caller,
  request: v.variant('action', [
    v.object({ action: v.picklist(['pause', 'resume', 'stop', 'lend']) }),
    v.object({ action: v.literal('pace'), pace: PaceChange }),
    v.object({ action: v.literal('other'), name: v.string(), args: fields }),
  ]),
});

const Answer: v.GenericSchema<unknown, RunAnswer> = v.object({
  result: v.optional(v.unknown()),
  error: v.optional(
    v.object({
      kind: v.picklist(['failed', 'usage', 'refused', 'locked', 'interrupted']),
      // Any text, since a run of a later release may answer with a code that this one lacks.
      code: v.pipe(
        v.string(),
        v.transform((code) => code as ErrorCode),
      ),
      message: v.string(),
      hint: v.optional(v.string()),
    }),
  ),
});

const Entry: v.GenericSchema<unknown, HistoryEntry> = v.object({
  at: v.pipe(v.string(), v.isoTimestamp()),
  ...Caller.entries,
  changes: v.array(v.string()),
  exitCode: v.nullable(v.number()),
  elapsedMs: v.nullable(count),
  error: v.nullable(v.string()),
});

const Retired: v.GenericSchema<unknown, Retirement> = v.object({
  target: v.string(),
  switchedAt: v.string(),
  servers: v.array(v.string()),
});

const Targets: v.GenericSchema<unknown, KnownTargets> = v.object({
  site: v.pipe(v.string(), v.regex(/^\w+$/)),
  earlier: v.array(v.string()),
  targets: v.array(v.object({ target: v.string(), options: fields, isShared: v.boolean(), mayEvict: v.boolean() })),
});

const Restarts: v.GenericSchema<unknown, RestartRecord> = v.object({
  runs: v.array(v.object({ selection: v.string(), at: v.string(), pending: v.array(v.string()) })),
  servers: v.array(
    v.object({
      server: v.string(),
      at: v.string(),
      runId: v.string(),
      masterRunId: v.string(),
      replicaReads: v.boolean(),
    }),
  ),
});

const Versioned = v.pipe(v.string(), v.parseJson(), v.looseObject({ version: v.literal(VERSION) }));

function encode(record: object): Buffer {
  return Buffer.from(JSON.stringify({ version: VERSION, ...record }));
}

/** Empty for a node that is damaged or of a later version, so that such a record never blocks a repair. */
function decode<T>(format: v.GenericSchema<unknown, T>, data: Buffer | undefined): T[] {
  const stored = v.safeParse(Versioned, data?.toString());
  const record = stored.success ? v.safeParse(format, stored.output) : undefined;
  return record?.success ? [record.output] : [];
}
