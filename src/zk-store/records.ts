/**
 * This tool's own records of a product: runs, requests to them, and the history. They are outside `/codis3`, where a
 * dashboard, a dump or an earlier release would take them for the product's metadata. None needs the product's lock.
 */
import { randomBytes } from 'node:crypto';
import type { Retirement } from '../model/cutover.js';
import { MOST_HISTORY_ENTRIES, type HistoryEntry } from '../model/history.js';
import { isLive, type PostedRequest, type RunAnswer, type RunRecord } from '../model/run.js';
import { LOCK_LIFETIME_MS, type Client } from './client.js';
import { newLockNode, parseLockNode } from './lock-node.js';
import { recordsPath } from './paths.js';
import { Answer, decode, encode, Entry, Request, Retired, Run } from './record-formats.js';

type Reading = <T>(read: (client: Client) => Promise<T>) => Promise<T>;

/** Ids sort by time. */
export function newRecordId(): string {
  const microseconds = Date.now() * 1000 + (Math.floor(performance.now() * 1000) % 1000);
  lastIdTime = Math.max(lastIdTime + 1, microseconds);
  return `${lastIdTime}-${randomBytes(4).toString('hex')}`;
}
let lastIdTime = 0;

export class Records {
  private readonly root: string;
  /** The nodes that say that this process's runs are alive. Like a lock, such a node goes when its owner does. */
  private readonly signsOfLife = new Map<string, { client: Client; data: Buffer }>();

  /** Every call here may be repeated, so `using` may try it again on a new connection. */
  constructor(
    private readonly using: Reading,
    readonly product: string,
  ) {
    this.root = recordsPath(product);
  }

  /** Newest first. A run whose process is gone reads as `interrupted`, or as `stopped` if it was paused. */
  readRuns(): Promise<RunRecord[]> {
    return this.using(async (client) => {
      const nodes = await client.readChildren(`${this.root}/runs`);
      const runs = [...nodes.values()].flatMap(({ data }) => decode(Run, data));
      const seen = await Promise.all(runs.map((run) => this.withTrueState(client, run)));
      return seen.sort((a, b) => (a.id < b.id ? 1 : -1));
    });
  }

  writeRun(run: RunRecord): Promise<void> {
    return this.put(`runs/${run.id}`, run);
  }

  removeRun(id: string): Promise<void> {
    return this.remove(`runs/${id}`);
  }

  /** Call it before a run's first record, and now and then afterwards: the sign goes with a lost connection. */
  showAlive(id: string): Promise<void> {
    const path = `${this.root}/alive/${id}`;
    return this.using(async (client) => {
      const sign = this.signsOfLife.get(id);
      if (sign?.client === client && (await client.read(path)) !== undefined) return;
      if (sign !== undefined) await client.removeLock(path, sign.data);
      const data = sign?.data ?? newLockNode(this.product);
      this.signsOfLife.set(id, { client, data });
      await client.createLock(path, data);
    });
  }

  /** Removes the sign of life of a run of this process. */
  async showEnded(id: string): Promise<void> {
    const sign = this.signsOfLife.get(id);
    this.signsOfLife.delete(id);
    if (sign !== undefined) await this.using((client) => client.removeLock(`${this.root}/alive/${id}`, sign.data));
  }

  /** Removes all that an ended run has left: its record, its sign of life, and the requests to it. */
  async forgetRun(id: string): Promise<void> {
    const requests = (await this.readRequests()).filter(({ run }) => run === id);
    const withdrawals = requests.map((request) => this.withdraw(request.id));
    await Promise.all([this.removeRun(id), this.remove(`alive/${id}`), ...withdrawals]);
  }

  /** For a product that is gone; its history stays. Never throws: a record whose slots are gone means nothing. */
  async forgetRuns(): Promise<void> {
    await Promise.allSettled(['runs', 'alive', 'requests', 'answers'].map((name) => this.remove(name)));
  }

  post(request: PostedRequest): Promise<void> {
    return this.put(`requests/${request.id}`, request);
  }

  /** Oldest first. */
  async readRequests(): Promise<PostedRequest[]> {
    const nodes = await this.using((client) => client.readChildren(`${this.root}/requests`));
    return [...nodes.values()].flatMap(({ data }) => decode(Request, data)).sort((a, b) => (a.id < b.id ? -1 : 1));
  }

  answer(id: string, answer: RunAnswer): Promise<void> {
    return this.put(`answers/${id}`, answer);
  }

  async readAnswer(id: string): Promise<RunAnswer | undefined> {
    return decode(Answer, (await this.using((client) => client.read(`${this.root}/answers/${id}`)))?.data)[0];
  }

  /** Removes a request and its answer. */
  async withdraw(id: string): Promise<void> {
    await Promise.all([this.remove(`requests/${id}`), this.remove(`answers/${id}`)]);
  }

  /** Newest first. */
  async readHistory(): Promise<HistoryEntry[]> {
    const nodes = await this.using((client) => client.readChildren(`${this.root}/history`));
    return [...nodes].sort(([a], [b]) => (a < b ? 1 : -1)).flatMap(([, { data }]) => decode(Entry, data));
  }

  /** An entry has a node to itself, so writers never collide. Writing an id again replaces its entry. */
  writeHistory(id: string, entry: HistoryEntry): Promise<void> {
    return this.put(`history/${id}`, entry);
  }

  async trimHistory(): Promise<void> {
    const ids = (await this.using((client) => client.list(`${this.root}/history`))) ?? [];
    for (const id of ids.sort().slice(0, -MOST_HISTORY_ENTRIES)) await this.remove(`history/${id}`);
  }

  async readRetirement(): Promise<Retirement | undefined> {
    return decode(Retired, (await this.using((client) => client.read(`${this.root}/cutover`)))?.data)[0];
  }

  /** Undefined removes it. */
  writeRetirement(retirement: Retirement | undefined): Promise<void> {
    return retirement === undefined ? this.remove('cutover') : this.put('cutover', retirement);
  }

  private async withTrueState(client: Client, run: RunRecord): Promise<RunRecord> {
    if (!isLive(run)) return run;
    const sign = await client.read(`${this.root}/alive/${run.id}`);
    // A file does not lapse, so only the age of the record tells of a process that is frozen, or on another host.
    const silent = !client.locksLapse && Date.now() - Date.parse(run.updatedAt) > LOCK_LIFETIME_MS;
    if (sign !== undefined && !silent && parseLockNode(sign.data, client.locksLapse).alive !== false) return run;
    return { ...run, state: run.state === 'paused' ? 'stopped' : 'interrupted', lending: false };
  }

  private put(name: string, record: object): Promise<void> {
    return this.using((client) => client.put(`${this.root}/${name}`, encode(record)));
  }

  private remove(name: string): Promise<void> {
    return this.using((client) => client.removeTree(`${this.root}/${name}`));
  }
}
