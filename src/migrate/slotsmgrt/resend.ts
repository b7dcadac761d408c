/** Guards keys that are sent a second time against their first transfer, which may yet arrive. */
import { asNumber, isReplyError } from '../../clients/redis.js';
import type { WriteContext } from '../../routing/write-context.js';
import { endLateTransfers } from '../late-transfers.js';
import type { Link } from '../link.js';
import { withProbeKey } from '../probe-key.js';

/** Ends the sync transfers that the source gave up after `waitedMs`, and runs `resend`. */
export async function resending<T>(
  context: WriteContext,
  link: Link,
  waitedMs: number | undefined,
  resend: () => Promise<T>,
): Promise<T> {
  // A connection of its own also names a dead target, which the source's error does not.
  const end = (spareNewest: boolean): Promise<void> =>
    context.remotes.withConnection(link.target.address, (target) =>
      endLateTransfers(context, target, { kind: 'sync', waitedMs, spareNewest }),
    );
  const probe = await sendProbe(context, link);
  await end(probe !== 'failed');
  const result = await resend().catch(async (error: unknown) => {
    if (isReplyError(error)) await end(false);
    throw error;
  });
  // Only the keys sent since have shown which connection is in use.
  if (probe === 'unsent') await end(true);
  return result;
}

/**
 * The source keeps one connection to the target, and would not notice its end before a client's request failed on it.
 * After a key has gone through, that connection is the newest; after one has failed, there is none.
 */
async function sendProbe({ remotes, settings }: WriteContext, link: Link): Promise<'sent' | 'failed' | 'unsent'> {
  const { timeoutMs, migration } = settings;
  const [source, target] = [await remotes.server(link.source.address), await remotes.server(link.target.address)];
  return withProbeKey(link.groups, { source, target, timeoutMs }, ({ key }) =>
    // The long wait, since the target may be busy with a big key.
    source.call(['SLOTSMGRTONE', ...link.destination, migration.timeoutMs, key], migration.timeoutMs + timeoutMs).then(
      (moved) => (asNumber(moved) > 0 ? 'sent' : 'unsent'),
      (error: unknown) => {
        if (!isReplyError(error)) throw error;
        return 'failed';
      },
    ),
  );
}
