/**
 * Appends a big stream to a file. Entries never change, so they go in as they come. Groups, deletions and trimming go
 * in only at the end: an entry can be pending after it was deleted, but can be claimed only while it exists.
 */
import { asFields, asList, asNumber, asText } from '../clients/resp.js';
import type { Reply } from '../clients/resp.js';
import { CopyInvalid } from '../transfer/big-keys/part-copier.js';
import type { KeyPair, PartCopier } from '../transfer/big-keys/part-copier.js';
import type { Words } from '../transfer/feeds/feed.js';
import { byId, formatId, idOf, parseId, PENDING_ENTRY_BYTES } from '../transfer/redis/compare-by-type.js';
import type { StreamId } from '../transfer/redis/compare-by-type.js';
import type { KeyCommand } from '../transfer/redis/destination.js';
import { PAGE_ELEMENTS, PageSize } from '../transfer/redis/page-reader.js';
import { createStream, PLACEHOLDER_FIELDS } from '../transfer/redis/value-commands.js';

const MAX_DELETED_IDS = 300_000;
const ID = /^\d+(-\d+)?$/;
/** What these change shows in the stream's ids, its length and its groups. */
const FOLLOWED = new Set(['XADD', 'XTRIM', 'XACK', 'XCLAIM', 'XGROUP', 'XSETID']);
const DELETING = new Set(['XDEL', 'XDELEX', 'XACKDEL']);

export class StreamParts implements PartCopier {
  readonly hasSameLength = true;
  /** The last id of the stream when the pass began. */
  private passEnd: StreamId | undefined;
  /** The file has every entry up to this id. */
  private copied = 0n;
  private isBehind = true;
  /** Ids that a write has named, and that may be gone; and those that are. */
  private readonly named = new Set<StreamId>();
  private readonly deleted = new Set<StreamId>();
  private groupWrites = 0;
  /** What `readMembers` gave, and how many writes to groups had been reported when that step began. */
  private members: { readonly writes: number; readonly commands: readonly KeyCommand[] } | undefined;
  private readonly pageSize = new PageSize();

  constructor(
    private readonly pair: KeyPair,
    private readonly copy: { length: number | null; closing: readonly KeyCommand[] },
  ) {}

  get dirtyCount(): number {
    if (this.passEnd === undefined || this.copied < this.passEnd) return Infinity;
    return (this.isBehind ? PAGE_ELEMENTS : 0) + this.named.size;
  }

  written(name: string, words: Words): boolean {
    if (name !== 'XADD' && name !== 'XTRIM') this.groupsWritten();
    if (!DELETING.has(name)) return FOLLOWED.has(name);
    for (const word of words.slice(2)) if (ID.test(String(word))) this.named.add(parseId(word));
    return this.named.size + this.deleted.size <= MAX_DELETED_IDS;
  }

  groupsWritten(): void {
    this.groupWrites++;
  }

  compare(): void {}

  async step(): Promise<number> {
    const { key, source } = this.pair;
    const writes = this.groupWrites;
    if (this.passEnd === undefined) await this.pair.write(createStream(key));
    const [summary, groups] = await Promise.all([
      source.call(['XINFO', 'STREAM', key]),
      source.call(['XINFO', 'GROUPS', key]),
    ]);
    const stream = asFields(summary);
    const lastId = parseId(stream.get('last-generated-id'));
    this.passEnd ??= lastId;
    if (lastId < this.copied) throw new CopyInvalid('outrun');
    const infos = asList(groups).map(asFields);
    const parts = (await this.findDeleted()) + (this.copied < lastId ? await this.copyEntries(lastId, infos) : 0);
    this.isBehind = this.copied < lastId;
    if (this.isBehind) return Math.max(1, parts);
    if (this.members?.writes !== writes) this.members = { writes, commands: await this.readMembers(infos) };
    this.prepareEnd(stream, infos);
    return Math.max(1, parts);
  }

  private async findDeleted(): Promise<number> {
    const { key, source } = this.pair;
    const ids = [...this.named].slice(0, this.pageSize.count);
    for (const id of ids) this.named.delete(id);
    const found = await source.callAll(
      source.pageBytes,
      ids.map((id) => ['XRANGE', key, formatId(id), formatId(id)]),
    );
    // A later entry is read after its deletion, or named again.
    ids.forEach((id, at) => id <= this.copied && asList(found[at]).length === 0 && this.deleted.add(id));
    return ids.length;
  }

  private async copyEntries(lastId: StreamId, groups: readonly ReadonlyMap<string, Reply>[]): Promise<number> {
    const { key, source } = this.pair;
    const from = this.copied + 1n;
    const request = { command: 'XRANGE', key, from: formatId(from), to: formatId(lastId) } as const;
    const { elements, isLast } = await source.read(request, this.pageSize);
    const to = isLast ? lastId : idOf(elements.at(-1));
    const fields = new Map(elements.map((entry) => [idOf(entry), asList(asList(entry)[1]) as Buffer[]]));
    // Read after the entries, so that each id which is pending then is in the page, or is gone for good.
    for (const group of groups) {
      for (const id of (await this.readPending(group.get('name') as Buffer, from, to)).map(idOf)) {
        if (fields.has(id)) continue;
        fields.set(id, PLACEHOLDER_FIELDS);
        this.deleted.add(id);
      }
    }
    const ids = [...fields.keys()].sort(byId);
    await this.pair.write(ids.map((id) => ['XADD', key, formatId(id), ...(fields.get(id) ?? [])]));
    this.copied = to;
    return ids.length;
  }

  private prepareEnd(stream: ReadonlyMap<string, Reply>, groups: readonly ReadonlyMap<string, Reply>[]): void {
    const { key } = this.pair;
    const text = (name: string): string => asText(stream.get(name));
    const firstEntry = stream.get('first-entry');
    // XDEL raises the highest deleted id and trimming does not, so what may have been trimmed is trimmed here too.
    for (const id of this.deleted) if (!Array.isArray(firstEntry) || id < idOf(firstEntry)) this.deleted.delete(id);
    const isCounted = stream.has('entries-added');
    const counters = isCounted
      ? ['ENTRIESADDED', text('entries-added'), 'MAXDELETEDID', text('max-deleted-entry-id')]
      : [];
    const position = (group: ReadonlyMap<string, Reply>): [Buffer, string] => [
      group.get('name') as Buffer,
      asText(group.get('last-delivered-id')),
    ];
    this.copy.length = asNumber(stream.get('length'));
    this.copy.closing = [
      ...groups.map((group): KeyCommand => ['XGROUP', 'CREATE', key, ...position(group)]),
      ...(this.members?.commands ?? []),
      ...[...this.deleted].map((id): KeyCommand => ['XDEL', key, formatId(id)]),
      ['XTRIM', key, 'MAXLEN', this.copy.length],
      ['XSETID', key, text('last-generated-id'), ...counters],
      // After the stream's own counters, since a server limits `entries-read` by them.
      ...(isCounted ? groups : []).map((group): KeyCommand => [
        'XGROUP',
        'SETID',
        key,
        ...position(group),
        'ENTRIESREAD',
        asText(group.get('entries-read') ?? -1),
      ]),
    ];
  }

  /** The consumers of the groups, and what is pending for them. */
  private async readMembers(groups: readonly ReadonlyMap<string, Reply>[]): Promise<KeyCommand[]> {
    const { key, source, server } = this.pair;
    const commands: KeyCommand[] = [];
    for (const name of groups.map((group) => group.get('name') as Buffer)) {
      const [consumers, pending] = await Promise.all([
        source.call(['XINFO', 'CONSUMERS', key, name]),
        this.readPending(name, 0n, this.copied),
      ]);
      const now = Math.round(Date.now() + server.reader.traits.clock.aheadMs);
      for (const [id, consumer, idleMs, deliveries] of pending.map(asList)) {
        const delivery = ['TIME', now - asNumber(idleMs), 'RETRYCOUNT', asText(deliveries)];
        commands.push(['XCLAIM', key, name, consumer as Buffer, 0, asText(id), ...delivery, 'FORCE', 'JUSTID']);
      }
      for (const consumer of asList(consumers).map(asFields)) {
        if (asNumber(consumer.get('pending')) === 0)
          commands.push(['XGROUP', 'CREATECONSUMER', key, name, consumer.get('name') as Buffer]);
      }
    }
    return commands;
  }

  private async readPending(group: Buffer, from: StreamId, to: StreamId): Promise<Reply[]> {
    const { key, source } = this.pair;
    const count = Math.floor(source.pageBytes / PENDING_ENTRY_BYTES);
    const entries: Reply[] = [];
    for (let next = from; next <= to; next = idOf(entries.at(-1)) + 1n) {
      const command = ['XPENDING', key, group, formatId(next), formatId(to), count];
      const page = asList((await source.callAll(source.pageBytes, [command]))[0]);
      for (const entry of page) entries.push(entry);
      if (page.length < count) break;
    }
    return entries;
  }
}
