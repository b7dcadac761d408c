import { refuseStrandingAssignment } from '../../dashboard/unchecked.js';
import type { AdminApi } from '../../dashboard/unchecked.js';
import { usage } from '../../model/errors.js';
import { formatNumber } from '../../model/quantities.js';
import { SLOT_COUNT } from '../../model/slots.js';
import { UNASSIGNED } from '../../model/topology.js';
import type { Line } from './line.js';
import { printJson } from './output.js';
import { withEffects, withLineSession } from './session.js';

/** The preview takes any range, so a slip of the hand must not fill the memory. */
const WIDEST_RANGE = 100_000;

export async function assignSlots(line: Line, api: AdminApi): Promise<void> {
  const [first, last] = [line.integer('beg'), line.integer('end')];
  if (last - first >= WIDEST_RANGE) {
    throw usage('bad-slot', `the range has over ${formatNumber(WIDEST_RANGE)} slots, where there are ${SLOT_COUNT}`);
  }
  const offline = line.has('offline');
  const group = offline ? UNASSIGNED : line.integer('gid');
  const slots = Array.from({ length: last - first + 1 }, (_, index) => first + index);
  const records = slots.map((id) => ({ id, group_id: group, action: {} }));
  if (!line.has('confirm')) return printJson(line, records);
  // The dashboard refuses anything else as a whole.
  const valid = first >= 0 && last < SLOT_COUNT && (offline || group !== UNASSIGNED);
  if (valid && !line.has('force')) {
    await withLineSession(line, async (session) =>
      refuseStrandingAssignment(await session.cluster(), api, { slots, group }),
    );
  }
  const call = (): Promise<string> => api.put('slots/assign', offline ? ['offline'] : [], records);
  await withEffects(line, api, call, (effects) => effects.assignSlots(slots, group));
}
