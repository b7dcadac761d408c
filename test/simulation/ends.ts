/** The engine's Source and Sink, on model servers. They promise what the real ones do, and no more. */
import { failed } from '../../src/model/errors.js';
import { isOwnKey } from '../../src/model/keys.js';
import { allEnded } from '../../src/model/stop.js';
import type { KeyWrite, Pass, ScannedPage } from '../../src/transfer/interfaces.js';
import type { BigKey, CopyResult, Difference, Feed, Page, Sink, Source } from '../../src/transfer/interfaces.js';
import { pagesOfTurns, Turns } from '../../src/transfer/threads/turns.js';
import type { PageWork } from '../../src/transfer/threads/turns.js';
import { areEqual, BIG_PARTS, digestOf, isBig, keyOf, live } from './servers.js';
import type { Change, Group, Key, Value } from './servers.js';
import { ServerConnection } from './tool.js';
import type { Tool } from './tool.js';

export const keysOf = ({ database, keys }: Page): Key[] => keys.map((key) => keyOf(database, key.toString()));

/** A key that comes or goes during the scan may be listed or not, and any key may be listed twice. */
export async function* scan(tool: Tool, group: Group, slots: readonly number[]): AsyncGenerator<Page> {
  const { random, plan } = tool.world;
  const connection = tool.to(group);
  const list = (): Key[] =>
    connection.server.keys().filter(({ slot, name }) => slots.includes(slot) && !isOwnKey(Buffer.from(name)));
  const databases = await connection.call('databases', () => new Set(list().map(({ database }) => database)));
  for (const database of databases) {
    for (let cursor: string | undefined = ''; cursor !== undefined;) {
      const from: string = cursor;
      const [page, next] = await connection.call('scan', (): [string[], string | undefined] => {
        const all = list().flatMap((key) => (key.database === database ? key.name : []));
        const left = all.filter((name) => name > from).sort();
        const names = left.slice(0, Math.min(plan.pageKeys + 2, 500));
        const again = all.length > 0 && random.chance(0.2) ? [random.pick(all)] : [];
        return [[...names, ...again], names.length < left.length ? names.at(-1) : undefined];
      });
      cursor = next;
      yield { database, keys: page.map((name) => Buffer.from(name)) };
    }
  }
}

export function read(connection: ServerConnection, what: string, page: Page): Promise<Value[]> {
  return connection.call(what, () => keysOf(page).map((key) => connection.server.get(key)));
}

export async function absent(connection: ServerConnection, page: Page): Promise<Buffer[]> {
  const values = await read(connection, 'exists', page);
  return page.keys.filter((_, at) => values[at] === undefined);
}

class ModelFeed implements Feed {
  hasDetail: boolean;
  private readonly connection: ServerConnection;
  private flushes = 0;
  private isClosed = false;

  constructor(
    private readonly tool: Tool,
    group: Group,
    private readonly onWrite: (write: KeyWrite) => void,
  ) {
    this.connection = new ServerConnection(tool, tool.to(group).server, true);
    this.hasDetail = tool.world.plan.hasDetail;
  }

  async start(): Promise<this> {
    const { server } = this.connection;
    await this.connection.call('watch', () => {
      this.flushes = server.flushes;
      server.listeners.add(this.listener);
      this.tool.world.checker.feedStarted(server);
    });
    return this;
  }

  async barrier(): Promise<void> {
    const { server, name } = this.connection;
    const { scheduler, checker } = this.tool.world;
    const [flushes, at] = await this.connection.call('barrier', () => [server.flushes, scheduler.now]);
    if (flushes === this.flushes) return checker.barrierPassed(server, at);
    this.tool.wasCutOff = true;
    throw failed('server-flushed', `the ${name} shows a flush`);
  }

  close(): Promise<void> {
    this.isClosed = true;
    this.connection.server.listeners.delete(this.listener);
    return Promise.resolve();
  }

  private readonly listener = ({ key, after, part }: Change): void => {
    if (this.connection.loses || !this.tool.isAlive) return;
    if (!this.hasDetail) this.tool.world.checker.reportedWithoutDatabase(this.connection.server, key);
    const name = Buffer.from(key.name);
    const members = part === undefined ? undefined : [Buffer.of(part)];
    const write = this.hasDetail
      ? { key: name, database: key.database, members, isRemoval: after === undefined }
      : { key: name, database: undefined };
    this.connection.reply(() => this.isClosed || this.onWrite(write));
  };
}

export class ModelSource implements Source {
  readonly name: string;
  readonly slots: readonly number[];
  readonly roundTripMs: number;
  readonly connection: ServerConnection;
  private feed: ModelFeed | undefined;

  constructor(
    private readonly tool: Tool,
    private readonly group: Group,
  ) {
    const { world } = tool;
    [this.name, this.roundTripMs, this.connection] = [group.name, world.plan.latencyMs, tool.to(group)];
    this.slots = world.slots.filter((slot) => world.sourceOf(slot) === group && !world.purged.has(slot));
  }

  scan(slots: readonly number[]): AsyncIterable<Page> {
    return scan(this.tool, this.group, slots);
  }

  databases(): Promise<number[]> {
    const { connection } = this;
    return connection.call('databases', () => [...new Set(connection.server.keys().map(({ database }) => database))]);
  }

  absent(page: Page): Promise<Buffer[]> {
    return absent(this.connection, page);
  }

  async notExpired(page: Page): Promise<Buffer[]> {
    const gone = await this.absent(page);
    return page.keys.filter((key) => !gone.includes(key));
  }

  async watch(onWrite: (write: KeyWrite) => void): Promise<Feed> {
    this.feed = new ModelFeed(this.tool, this.group, onWrite);
    if ((await this.databases()).length > 1) this.wantCommands();
    return this.feed.start();
  }

  wantCommands(): void {
    if (this.feed && this.tool.world.plan.canUpgradeFeed) this.feed.hasDetail = true;
  }

  confirmIntact(): Promise<void> {
    return this.connection.call('confirm', () => {
      if (!this.connection.server.isMaster) throw failed('failover-in-progress', `${this.name} has another master`);
    });
  }
}

export class ModelSink implements Sink<ModelSource> {
  readonly name = 'the target';
  private readonly losses: Map<Group, number>;

  constructor(private readonly tool: Tool) {
    this.losses = new Map(tool.world.targets.map((group) => [group, this.lossesOf(group)]));
  }

  async *scan(slots: readonly number[]): AsyncGenerator<Page> {
    for (const group of this.groupsOf(slots)) {
      const own = slots.filter((slot) => this.tool.world.targetOf(slot) === group);
      yield* scan(this.tool, group, own);
    }
  }

  pass(source: ModelSource, pass: Pass): AsyncIterable<ScannedPage> | undefined {
    if (!this.tool.world.plan.hasTurns) return undefined;
    const work: PageWork = {
      roundTripMs: source.roundTripMs,
      scan: () => source.scan(pass.slots),
      copy: (page) => this.copy(source, page, false),
      compare: async (page) => (await this.compare(source, page)).map(({ key }) => key),
    };
    this.tool.world.seen.add('turns');
    const turns = new Turns(work, this.tool.clock);
    return pagesOfTurns(pass, (request) => turns.take(request));
  }

  async copy(source: ModelSource, page: Page, _mayExist: boolean, mostParts = 1): Promise<CopyResult> {
    const { database } = page;
    this.tool.world.checker.reads(source.name, page);
    const values = await read(source.connection, 'read', page);
    const sized = (fits: (parts: number) => boolean): Buffer[] =>
      page.keys.filter((_, at) => fits(values[at]?.parts.length ?? 0));
    const small = { database, keys: sized((parts) => parts > 0 && parts <= mostParts) };
    await this.onEach(small, 'write', (key, at) => this.write(key, values[page.keys.indexOf(small.keys[at])]));
    return {
      copied: small.keys.length,
      absent: sized((parts) => parts === 0),
      big: sized((parts) => parts === BIG_PARTS).map((key) => new ModelBigKey(this.tool, source, this, database, key)),
      rest: sized((parts) => parts > mostParts && parts < BIG_PARTS).map((key) => ({
        ...{ keys: [key], expectedMs: 5 },
        copy: () => this.copy(source, { database, keys: [key] }, true, 2),
      })),
    };
  }

  async compare(source: ModelSource, page: Page): Promise<Difference[]> {
    const { scheduler, checker } = this.tool.world;
    checker.reads(source.name, page);
    const [originals, copies] = await allEnded([
      read(source.connection, 'digest', page),
      this.onEach(page, 'digest', (key) => this.connectionOf(key).server.get(key)),
    ]);
    return page.keys.flatMap((key, at): Difference[] => {
      const [original, copy] = [live(originals[at], scheduler.now), live(copies[at], scheduler.now)];
      if (areEqual(original, copy, scheduler.now)) return [];
      if (!original || !copy) return [{ key, kind: original ? 'missing' : 'extra' }];
      return [{ key, kind: digestOf(original) === digestOf(copy) ? 'ttl' : 'value' }];
    });
  }

  async remove(page: Page): Promise<void> {
    await this.onEach(page, 'remove', (key) => this.write(key, undefined));
  }

  async watch(slots: readonly number[], onWrite: (write: KeyWrite) => void): Promise<Feed | undefined> {
    const { plan, checker } = this.tool.world;
    checker.comparisonBegins(slots);
    if (!plan.canWatchSink) return undefined;
    const feeds = await allEnded(this.groupsOf(slots).map((group) => new ModelFeed(this.tool, group, onWrite).start()));
    return {
      barrier: async () => void (await allEnded(feeds.map((feed) => feed.barrier()))),
      close: async () => void (await allEnded(feeds.map((feed) => feed.close()))),
    };
  }

  async awaitReplicas(slots: readonly number[], waitMs: number): Promise<boolean> {
    const { tool } = this;
    const waits = this.groupsOf(slots).map((group) =>
      tool.to(group).call('wait', () => tool.to(group).server.replicatedAt - tool.world.scheduler.now),
    );
    const lagMs = Math.max(...(await allEnded(waits)));
    if (lagMs <= 0) return true;
    await tool.clock.sleep(Math.max(0, Math.min(lagMs, waitMs)));
    // A replica that has taken over acknowledges nothing more.
    return lagMs <= waitMs && this.groupsOf(slots).every((group) => tool.to(group).server === group.master);
  }

  async confirmIntact(slots: readonly number[]): Promise<void> {
    const confirm = (group: Group): Promise<void> =>
      this.tool.to(group).call('confirm', () => {
        if (!this.tool.to(group).server.isMaster)
          throw failed('failover-in-progress', `${group.name} has another master`);
        if (this.lossesOf(group) !== this.losses.get(group)) throw failed('server-flushed', `${group.name} lost keys`);
      });
    await allEnded(this.groupsOf(slots).map(confirm));
  }

  connectionOf({ slot }: Key): ServerConnection {
    return this.tool.to(this.tool.world.targetOf(slot));
  }

  /** What the server does on a request. */
  write(key: Key, value: Value): void {
    const { server } = this.connectionOf(key);
    this.tool.world.checker.toolWrites(server, key, value);
    server.set(key, value, 'tool');
  }

  /** One request to each target that has any of the keys. */
  private async onEach<T>(page: Page, what: string, run: (key: Key, at: number) => T): Promise<T[]> {
    const { world } = this.tool;
    const keys = keysOf(page);
    const results: T[] = [];
    const ask = (group: Group): Promise<void> =>
      this.tool.to(group).call(what, () => {
        for (const [at, key] of keys.entries()) if (world.targetOf(key.slot) === group) results[at] = run(key, at);
      });
    await allEnded(this.groupsOf(keys.map(({ slot }) => slot)).map(ask));
    return results;
  }

  private groupsOf(slots: readonly number[]): Group[] {
    return [...new Set(slots.map((slot) => this.tool.world.targetOf(slot)))];
  }

  private lossesOf(group: Group): number {
    const { flushes, evictions } = this.tool.to(group).server;
    return flushes + evictions;
  }
}

const ALL_PARTS = Array.from({ length: BIG_PARTS }, (_, part) => part);
const PARTS_PER_STEP = 2;
/** A key whose passes are restarted this often goes whole from then on. */
const MOST_PASSES = 4;

/** A key whose name ends in 1 can only go whole. */
class ModelBigKey implements BigKey {
  hasEnded = false;
  private readonly id: Key;
  private pass = [...ALL_PARTS];
  private passes = 1;
  private readonly dirty = new Set<number>();
  private isComparing = false;
  private isStepping = false;

  constructor(
    private readonly tool: Tool,
    private readonly source: ModelSource,
    private readonly sink: ModelSink,
    readonly database: number,
    readonly key: Buffer,
  ) {
    this.id = keyOf(database, key.toString());
  }

  get wholeMs(): number {
    return this.id.name.endsWith('1') || this.passes > MOST_PASSES ? 10 : 0;
  }

  /** A part of a value that goes whole stands for many. */
  get dirtyCount(): number {
    return this.pass.length > 0 ? Infinity : this.dirty.size * (this.wholeMs > 0 ? 100 : 1);
  }

  written({ members }: KeyWrite): void {
    this.source.wantCommands();
    if (this.wholeMs > 0) for (const part of ALL_PARTS) this.dirty.add(part);
    else if (members) this.dirty.add(members[0][0]);
    else [this.pass, this.passes] = [[...ALL_PARTS], this.passes + 1];
  }

  compare(): void {
    [this.pass, this.isComparing] = [[...ALL_PARTS], true];
  }

  async step(): Promise<{ parts: number; hasWritten: boolean }> {
    const { id, source, sink } = this;
    const { scheduler, seen } = this.tool.world;
    if (this.isStepping) scheduler.fail(`rule 2: two steps on ${id.label} overlap`);
    seen.add('big key');
    this.isStepping = true;
    const most = this.wholeMs > 0 ? BIG_PARTS : PARTS_PER_STEP;
    const parts = this.pass.length > 0 ? this.pass.splice(0, most) : [...this.dirty].slice(0, most);
    for (const part of parts) this.dirty.delete(part);
    const value = await source.connection.call('read parts', () => source.connection.server.get(id));
    this.hasEnded = !isBig(value);
    const connection = sink.connectionOf(id);
    const write = (): boolean => {
      const old = connection.server.get(id);
      const kept = (part: number): number => (isBig(old) ? (old?.parts[part] ?? 0) : 0);
      const copy = { parts: ALL_PARTS.map((part) => (parts.includes(part) ? (value?.parts[part] ?? 0) : kept(part))) };
      if (this.isComparing && areEqual(old, copy, scheduler.now)) return false;
      sink.write(id, copy);
      return true;
    };
    const hasWritten = !this.hasEnded && (await connection.call('write parts', write));
    this.isStepping = false;
    return { parts: parts.length, hasWritten };
  }
}
