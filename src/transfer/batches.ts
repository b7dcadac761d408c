import type { Copier } from './copier.js';
import type { Piece } from './pipeline.js';

/** The most keys for one call. A script cannot unpack many more, and the source serves nobody meanwhile. */
export const BATCH_KEYS = 1000;
/** Well below the lowest limit that a server can put on one argument. */
const BATCH_NAME_BYTES = 256 * 1024;

/** Gathers the keys of one database into full batches, one for each destination. */
export class Batches {
  size = BATCH_KEYS;
  private readonly open = new Map<Copier, { keys: Buffer[]; bytes: number }>();

  constructor(
    private readonly database: number,
    private readonly again: boolean,
  ) {}

  /** Gives the work of a batch that this key has filled. */
  add(copier: Copier, key: Buffer): Piece | undefined {
    let batch = this.open.get(copier);
    if (batch === undefined) this.open.set(copier, (batch = { keys: [], bytes: 0 }));
    batch.bytes += key.length;
    if (batch.keys.push(key) < this.size && batch.bytes < BATCH_NAME_BYTES) return undefined;
    this.open.delete(copier);
    return copier.piece(this.database, batch.keys, this.again);
  }

  /** Takes the batches that are not full. */
  rest(): Piece[] {
    const pieces = [...this.open].map(([copier, { keys }]) => copier.piece(this.database, keys, this.again));
    this.open.clear();
    return pieces;
  }
}
