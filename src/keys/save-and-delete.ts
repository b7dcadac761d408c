/**
 * `key delete --backup`. Keys are watched, saved, synced to the disk, and then deleted in a transaction that fails if any
 * was written meanwhile. So the file has the very value that is deleted.
 */
import pLimit from 'p-limit';
import { saveBigKey } from '../backup/big-keys.js';
import type { BackupWriter } from '../backup/file/writer.js';
import type { Context } from '../clients/context.js';
import type { RedisConnection } from '../clients/redis.js';
import { deleteWatched, inDeletableBatches } from '../deletion/unwanted.js';
import type { Deletion } from '../deletion/unwanted.js';
import { slotOfKey } from '../model/slots.js';
import { readAsCommands } from '../transfer/redis/command-reader.js';
import { KeyReader } from '../transfer/redis/key-reader.js';
import { readTraits } from '../transfer/redis/server-traits.js';
import type { KeptKeys } from './change.js';
import { refuseSentSlots } from './placement.js';
import type { KeyBatch } from './scan.js';
import { SeenKeys } from './seen-keys.js';

/** A server's time for WATCH grows with the square of the keys. */
const KEYS_AT_ONCE = 500;
const TRIES = { small: 8, big: 2 };

interface Attempt {
  readonly batch: KeyBatch;
  readonly reader: KeyReader;
  readonly deletion: Deletion;
  /** Gets the keys that have gone. */
  readonly deleted: Buffer[];
}

export class SavingDeleter {
  readonly kept: KeptKeys = { busy: 0, recreated: 0 };
  /** A key is deleted only once: a second value would replace the first in the file. */
  private readonly gone = new SeenKeys();
  private readonly readers = new WeakMap<RedisConnection, KeyReader>();
  private readonly inTurn = pLimit(1);
  private hasSaved = false;
  private isFinished = false;

  constructor(
    private readonly context: Context,
    private readonly file: BackupWriter,
  ) {}

  /** Returns the keys that it has deleted. */
  async delete(batch: KeyBatch, deletion: Deletion): Promise<Buffer[]> {
    const { server, database, placement } = batch;
    refuseSentSlots(placement);
    if (this.gone.isFull && batch.isRepeat) {
      this.kept.busy += batch.keys.length;
      return [];
    }
    const distinct = [...new Map(batch.keys.map((key) => [key.toString('latin1'), key])).values()];
    const keys = distinct.filter((key) => !this.gone.has(database, key));
    this.kept.recreated += distinct.length - keys.length;
    const reader = await this.readerOf(server);
    await reader.source.select(database);
    const attempt: Attempt = { batch, reader, deletion: { ...deletion, server: reader.source }, deleted: [] };
    for await (const { small, big } of inDeletableBatches(server, database, keys)) {
      for (let at = 0; at < small.length; at += KEYS_AT_ONCE)
        await this.take(attempt, small.slice(at, at + KEYS_AT_ONCE));
      for (const key of big) await this.take(attempt, [key], 'big');
    }
    return attempt.deleted;
  }

  async finish(): Promise<void> {
    await this.file.finish();
    this.isFinished = true;
  }

  /** After a failure the file keeps all that was deleted. Never fails. */
  async close(): Promise<void> {
    if (this.isFinished) return;
    if (this.hasSaved) await this.file.checkpoint().catch(() => undefined);
    await this.file.abandon();
  }

  /** After a write, it tries each half by itself, so that a busy key holds no other back. */
  private async take(attempt: Attempt, keys: readonly Buffer[], size: keyof typeof TRIES = 'small'): Promise<void> {
    const { database } = attempt.batch;
    for (let tries = keys.length === 1 ? TRIES[size] : 1; tries > 0; tries--) {
      const { saved, big } = await this.save(attempt, keys, size);
      const deleted = await this.deleteSaved(attempt, saved, size);
      // The file must not bring back a key that stays, or that a client has deleted.
      const left = deleted === undefined ? saved : saved.filter((key) => !deleted.has(key));
      this.file.addRemovals(database, left);
      if (deleted === undefined) continue;
      for (const key of big) await this.take(attempt, [key], 'big');
      return;
    }
    if (keys.length === 1) return void this.kept.busy++;
    await attempt.batch.meter.checkpoint(attempt.batch.signal);
    await this.take(attempt, keys.slice(0, keys.length >> 1));
    await this.take(attempt, keys.slice(keys.length >> 1));
  }

  /** Among small keys, those that must be read in parts are left out, as `big`. */
  private async save(
    { batch: { database }, reader, deletion }: Attempt,
    keys: readonly Buffer[],
    size: keyof typeof TRIES,
  ): Promise<{ saved: Buffer[]; big: Buffer[] }> {
    const { file } = this;
    const [saved, big] = [[] as Buffer[], [] as Buffer[]];
    const source = { name: reader.source.address, reader, roundTripMs: reader.traits.roundTripMs };
    await reader.source.call(['WATCH', ...keys]);
    for await (const read of readAsCommands(reader, { database, keys })) {
      file.addKeys(database, read.values);
      for (const { key } of read.values) saved.push(key);
      await file.drain();
      for (const sized of read.big) {
        if (size === 'small') big.push(sized.key);
        else if (await saveBigKey(file, source, database, sized, deletion.afterPart)) saved.push(sized.key);
        else file.addRemovals(database, [sized.key]);
      }
    }
    if (saved.length > 0) await this.inTurn(() => file.checkpoint());
    this.hasSaved ||= saved.length > 0;
    return { saved, big };
  }

  /** Undefined if a key was written since it was read. */
  private async deleteSaved(
    { batch, deletion, deleted }: Attempt,
    saved: readonly Buffer[],
    size: keyof typeof TRIES,
  ): Promise<Set<Buffer> | undefined> {
    const { server, database } = batch;
    // Once its slot has switched, what was read is only a move's leftover.
    const { holders } = await batch.placementNow();
    const keys = saved.filter((key) => holders[slotOfKey(key)]?.includes(server.address));
    const remember = (some: readonly Buffer[]): void => some.forEach((key) => this.gone.add(database, key));
    const gone = await deleteWatched(deletion, keys, size === 'big').catch((error: unknown) => {
      // The transaction may have run.
      remember(keys);
      throw error;
    });
    remember(gone ?? []);
    deleted.push(...(gone ?? []));
    return gone && new Set(gone);
  }

  /** On a connection of its own, which lasts as long as the scan's is in use. */
  private async readerOf(server: RedisConnection): Promise<KeyReader> {
    const known = this.readers.get(server);
    if (known !== undefined) return known;
    const { remotes, settings } = this.context;
    const connection = await remotes.connect(server.address, { exactIntegers: true });
    const reader = new KeyReader(connection, await readTraits(connection), settings.timeoutMs);
    this.readers.set(server, reader);
    return reader;
  }
}
