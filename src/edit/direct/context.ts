import type { Change, Handlers } from '../../model/change.js';
import type { MoveTotals } from '../../model/progress.js';
import { project } from '../../model/project.js';
import type { WriteContext } from '../../routing/write-context.js';
import type { Writer } from '../../zk-store/store.js';

export interface StepContext extends WriteContext {
  readonly writer: Writer;
}

/**
 * A step carries out one checked change while we hold the lock. It must finish from any state that an earlier try
 * left, since it is run again from its start after the coordinator was lost.
 */
export type Steps<Kind extends Change['kind']> = Handlers<StepContext, Kind, Promise<MoveTotals | void>>;

/** The whole step, for a change that only edits metadata. */
export function storeChange({ writer }: WriteContext, change: Change): Promise<void> {
  return writer.update((topology) => project(topology, change));
}
