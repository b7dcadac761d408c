import type { Change } from '../../model/change.js';
import type { CheckContext, Checks } from './context.js';
import { groupChecks } from './group.js';
import { productChecks } from './product.js';
import { promotionChecks } from './promotion.js';
import { proxyChecks } from './proxy.js';
import { restoreChecks } from './restore.js';
import { refuseRetiredServers } from './retired.js';
import { sentinelChecks } from './sentinel.js';
import { serverChecks } from './server.js';
import { slotChecks } from './slot.js';

/** A kind that is absent is always safe. */
const CHECKS: Partial<Checks<Change['kind']>> = {
  ...productChecks,
  ...restoreChecks,
  ...groupChecks,
  ...serverChecks,
  ...promotionChecks,
  ...sentinelChecks,
  ...slotChecks,
  ...proxyChecks,
};

export async function checkChange<Kind extends Change['kind']>(
  context: CheckContext,
  change: Extract<Change, { kind: Kind }> & { kind: Kind },
): Promise<void> {
  await refuseRetiredServers(context, change);
  await CHECKS[change.kind]?.(context, change);
}
