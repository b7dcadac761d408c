/** Copies again the keys that were written. It copies their state and replays no command, so a retry does no harm. */
import { slotOfKey } from '../model/slots.js';
import { readDatabases } from '../remote/server-info.js';
import type { Backlog } from './backlog.js';
import { Batches } from './batches.js';
import type { Copier } from './copier.js';
import type { KeyReader } from './key-reader.js';
import type { Pipeline } from './pipeline.js';

/** The most keys of one step, which are all in memory as buffers. */
const STEP_KEYS = 20_000;

export class Recopier {
  /** Every database that has had keys. It only grows, since the copy of a database's last key must be deleted too. */
  readonly databases = new Set<number>();

  constructor(
    private readonly reader: KeyReader,
    private readonly backlog: Backlog,
    private readonly copiers: readonly (Copier | undefined)[],
    private readonly onlyDatabases: readonly number[] | undefined,
  ) {}

  /** Gives those that were not known before. */
  async findDatabases(): Promise<number[]> {
    const isNew = (database: number): boolean =>
      !this.databases.has(database) && (this.onlyDatabases?.includes(database) ?? true);
    const found = (await readDatabases(this.reader.source)).filter(isNew);
    for (const database of found) this.databases.add(database);
    return found;
  }

  /**
   * Copies what the backlog holds of these slots, but no further slot once `mostKeys` are done. Keys leave the log before
   * they are read, so that a later write logs them again. Those that the pipeline does not start go back.
   */
  async run(pipeline: Pipeline, slots: readonly number[], mostKeys = Infinity): Promise<number> {
    const { backlog } = this;
    // First, since a big key that the log leads to gets a piece of its own, and two must not run together.
    for (const piece of backlog.bigKeys.pieces(slots)) await pipeline.add(piece);
    let [keys, taken]: [Buffer[], number] = [[], 0];
    for (const slot of slots) {
      if (taken >= mostKeys || pipeline.unstarted.length > 0) break;
      for (const name of backlog.log.take(slot)) {
        taken++;
        if (keys.push(Buffer.from(name, 'latin1')) < STEP_KEYS) continue;
        await this.copy(pipeline, keys);
        keys = [];
      }
    }
    if (keys.length > 0) await this.copy(pipeline, keys);
    await pipeline.finish();
    for (const piece of pipeline.unstarted) for (const key of piece.keys) backlog.add(key);
    return taken;
  }

  /** A notice may not name its database. The list of databases is read beside the keys, to save a round trip. */
  private async copy(pipeline: Pipeline, keys: readonly Buffer[]): Promise<void> {
    const known = [...this.databases];
    const finding = this.findDatabases();
    finding.catch(() => undefined);
    for (const database of known) await this.copyIn(pipeline, database, keys);
    for (const database of await finding) await this.copyIn(pipeline, database, keys);
  }

  private async copyIn(pipeline: Pipeline, database: number, keys: readonly Buffer[]): Promise<void> {
    const batches = new Batches(database, true);
    for (const key of keys) {
      const piece = batches.add(this.copiers[slotOfKey(key)] as Copier, key);
      if (piece !== undefined) await pipeline.add(piece);
    }
    for (const piece of batches.rest()) await pipeline.add(piece);
  }
}
