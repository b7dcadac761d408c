/**
 * A cache may evict the ledger too, and its copies then look like someone else's keys. From then on a name that Codis
 * writes counts as Codis's, which is why `--allow-eviction` takes only a target that has no keys of its own.
 */
import { readInfo } from '../../clients/server-info.js';
import { allEnded } from '../../model/stop.js';
import type { TargetNode } from './node.js';
import type { Target } from './target.js';

/** One for a whole run, since a new master counts its evictions from zero. */
export class LostClaims {
  private haveBeenPossible = false;

  constructor(private readonly allowEviction: boolean) {}

  async arePossibleOn(target: Target): Promise<boolean> {
    if (!this.allowEviction || this.haveBeenPossible) return this.haveBeenPossible;
    const evicted = await allEnded((await target.masters()).map(mayHaveEvictedLedger));
    return (this.haveBeenPossible ||= evicted.includes(true));
  }
}

/** The ledger has no TTL, so a volatile policy spares it. */
async function mayHaveEvictedLedger({ control, info }: TargetNode): Promise<boolean> {
  const { evictedKeys, fields } = await readInfo(control);
  return evictedKeys > info.evictedKeys && fields.get('maxmemory_policy')?.startsWith('volatile') !== true;
}
