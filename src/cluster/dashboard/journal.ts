/** A dashboard has no place for drain marks, so they are kept in the coordinator, where one was given. */
import type { Context } from '../../live/context.js';
import type { Change } from '../../model/change.js';
import { messageOf } from '../../model/errors.js';
import { project } from '../../model/project.js';
import { emptyTopology } from '../../model/topology.js';
import type { Journal } from '../../model/topology.js';
import type { AdminApi } from '../../remote/admin-api.js';
import type { Store } from '../../zk-store/store.js';

const CHANGING_MARKS: readonly Change['kind'][] = ['set-drained', 'remove-group', 'assign-slots', 'move-slots'];

/** The store, if this dashboard holds its lock: beside `--dashboard`, a variable may name another cluster's. */
export async function storeBehind(
  { report }: Context,
  { model }: AdminApi,
  store: Store | undefined,
): Promise<Store | undefined> {
  try {
    return (await store?.readLock(model.product_name))?.token === model.token ? store : undefined;
  } catch (error) {
    report.warn(`${messageOf(error)}; going on without the marks of drained groups`);
    return undefined;
  }
}

export async function keepDrainMarks(store: Store, product: string, change: Change): Promise<void> {
  if (!CHANGING_MARKS.includes(change.kind)) return;
  const edit = (journal: Journal): Journal => project({ ...emptyTopology(product), journal }, change).journal;
  const { journal } = (await store.load(product)) ?? emptyTopology(product);
  if (JSON.stringify(edit(journal)) !== JSON.stringify(journal)) await store.updateJournal(product, edit);
}
