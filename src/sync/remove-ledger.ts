/** The last step of a copy. */
import type { Context } from '../clients/context.js';
import { messageOf } from '../model/errors.js';
import { TargetClient } from '../target/client.js';
import { eraseLedgers } from '../target/ledger.js';
import type { TargetAccess } from '../target/node.js';
import { formatTargetUrl } from '../target/url.js';

/** The copy stands without this, so a failure is a warning. Says whether it could. */
export async function removeLedger(
  { report }: Pick<Context, 'report'>,
  access: TargetAccess,
  knownNodes?: readonly string[],
): Promise<boolean> {
  try {
    const target = await TargetClient.open({ ...access, takesOver: true }, knownNodes);
    await eraseLedgers(target).finally(() => target.close());
    return true;
  } catch (error) {
    report.warn(
      `the keys codis-admin:cutover:* are still on ${formatTargetUrl(access.url)} (${messageOf(error)}); another run removes them`,
    );
    return false;
  }
}
