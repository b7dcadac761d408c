import { randomUUID } from 'node:crypto';
import { deleteUnwanted, emptyTrash } from '../deletion/unwanted.js';
import type { Deletion } from '../deletion/unwanted.js';
import { isTrashKey, TRASH_PREFIX } from '../model/keys.js';
import { counted } from '../model/quantities.js';
import { ALL_SLOTS, parseSlots, slotOfKey } from '../model/slots.js';
import { masterOf } from '../model/topology.js';
import type { Cluster } from '../product/cluster.js';
import { changeKeys } from './change.js';
import type { ChangeRequest, ChangeResult, KeptKeys, KeyChange, WriteBatch } from './change.js';
import type { SavingDeleter } from './save-and-delete.js';
import type { KeyBatch } from './scan.js';
import { describeMatch } from './wording.js';

export async function deleteKeys(
  cluster: Cluster,
  request: ChangeRequest,
): Promise<ChangeResult & { deleted: number }> {
  const { backup, filter } = request;
  const saving = backup === undefined ? undefined : await openBackup(cluster, backup, filter.patterns);
  const deleter = new KeyDeleter(cluster, request, saving);
  try {
    const result = await changeKeys(cluster, request, deleter);
    return { deleted: deleter.count, ...result };
  } finally {
    await saving?.close();
  }
}

async function openBackup(cluster: Cluster, path: string, patterns: readonly string[]): Promise<SavingDeleter> {
  const [{ openDeletionBackup }, { SavingDeleter }] = await Promise.all([
    import('../backup/saved-keys.js'),
    import('./save-and-delete.js'),
  ]);
  return new SavingDeleter(cluster, await openDeletionBackup(cluster, path, patterns));
}

class KeyDeleter implements KeyChange {
  readonly phase = 'delete';
  readonly intent: string;
  readonly kept: KeptKeys | undefined;
  count = 0;

  constructor(
    private readonly cluster: Cluster,
    private readonly request: ChangeRequest,
    private readonly saving: SavingDeleter | undefined,
  ) {
    this.intent = `delete the keys that match ${describeMatch(request)}`;
    this.kept = saving?.kept;
  }

  describeDone(mayCountTooFew: boolean): string {
    const { backup } = this.request;
    const saved = backup !== undefined && (this.count > 0 || mayCountTooFew) ? `, and saved in ${backup}` : '';
    return `${counted(this.count, 'key')} deleted${mayCountTooFew ? ', or more' : ''}${saved}`;
  }

  async apply(batch: WriteBatch): Promise<void> {
    const deletion = deletionOf(batch, (count) => (this.count += count));
    if (this.saving) return this.deleteCopies({ ...batch, keys: await this.saving.delete(batch, deletion) });
    await this.deleteCopies(batch);
    await deleteUnwanted(deletion, batch.keys);
  }

  async finish(): Promise<void> {
    await this.saving?.finish();
  }

  /** Frees the big keys that a killed run had renamed, but for any that a server may be sending. */
  readonly visitOwn = (batch: KeyBatch): Promise<void> => {
    const { moving, holders } = batch.placement;
    const isBeingSent = (slot: number): boolean => moving.has(slot) && holders[slot]?.length === 2;
    const trash = batch.keys.filter((key) => isTrashKey(key) && !isBeingSent(slotOfKey(key)));
    return emptyTrash(deletionOf(batch), trash);
  };

  /**
   * An unfinished move has copies on the group that does not serve the slot. If they stayed, it could take the keys for
   * lost, and keep its copies as the last ones. A running move itself deletes those that it has yet to switch.
   */
  private async deleteCopies(batch: WriteBatch): Promise<void> {
    const { topology, unfinished, moving } = batch.placement;
    for (const { source, target, slots, disputed } of topology.journal.copies) {
      const kept = new Set(disputed ? parseSlots(disputed) : []);
      for (const [group, state] of [
        [source, 'finished'],
        [target, 'copying'],
      ] as const) {
        const hasCopies = (slot: number): boolean =>
          unfinished.get(slot)?.state === state && !kept.has(slot) && (state === 'finished' || !moving.has(slot));
        const chosen = new Set(slots.filter(hasCopies));
        const keys = chosen.size === 0 ? [] : batch.keys.filter((key) => chosen.has(slotOfKey(key)));
        const address = masterOf(topology, group);
        if (keys.length === 0 || address === undefined) continue;
        await this.cluster.remotes.withConnection(address, (server) =>
          deleteUnwanted(deletionOf({ ...batch, server, proxy: undefined }), keys),
        );
      }
    }
  }
}

function deletionOf(batch: WriteBatch, onDeleted: Deletion['onDeleted'] = () => undefined): Deletion {
  const { server, proxy, database, meter, signal } = batch;
  return {
    ...{ server, proxy, database, onDeleted },
    newTrashKey: () => newTrashKey(batch),
    afterPart: (members) => meter.paceMembers(members, performance.now(), signal),
  };
}

/** In a slot at rest, so that no server sends it, and if possible in one of this server's, so that it is no stray. */
function newTrashKey({ server, placement: { holders, moving } }: KeyBatch): Buffer {
  const atRest = ALL_SLOTS.filter((slot) => !moving.has(slot));
  const held = atRest.filter((slot) => holders[slot]?.includes(server.address));
  const slots = new Set([held, atRest].find(({ length }) => length > 0) ?? ALL_SLOTS);
  for (;;) {
    const key = Buffer.from(TRASH_PREFIX + randomUUID());
    if (slots.has(slotOfKey(key))) return key;
  }
}
