import { messageOf, refused } from '../../model/errors.js';
import { isReplyError } from '../../remote/redis.js';
import type { Context } from '../../live/context.js';
import { withProbeKey } from '../probe-key.js';
import type { Pair } from '../mover.js';
import { moverBetween } from '../movers.js';

/**
 * Sends one key of our own from source to target, and deletes it. Nothing less shows that the source reaches the very
 * server that we know by that address, can log in there, and writes dumps that it can load.
 */
export async function probeTransfer(context: Context, pair: Pair): Promise<void> {
  const { move, source: from, target: to } = pair;
  const { timeoutMs } = context.settings;
  const [source, target] = [await context.remotes.server(from.address), await context.remotes.server(to.address)];
  const waitMs = Math.ceil(timeoutMs / 2);
  const obstacle = await withProbeKey(move, { source, target, timeoutMs }, async ({ key, value }) => {
    // With no key planted, these commands still connect, or find no key.
    const send = (): Promise<unknown> => source.call(moverBetween(from, to).sendCommand(context, pair, key, waitMs));
    try {
      // Twice, since the source's first try may use a socket that it kept from before the target restarted.
      await send().catch(send);
      if (value === undefined || (await target.text(['GET', key])) === value) return undefined;
      return 'from there, that address is another server';
    } catch (error) {
      if (!isReplyError(error)) throw error;
      return messageOf((error as Error).cause);
    }
  });
  if (obstacle === undefined) return;
  if (/payload version/i.test(obstacle)) {
    throw refused('dump-incompatible', `${to.address} cannot load the dumps of ${from.address}, which is newer`, {
      hint: 'give the target group a server at least as new: codis-admin server add, then server promote',
    });
  }
  throw refused('transfer-impossible', `${from.address} cannot send keys to ${to.address}: ${obstacle}`, {
    hint: 'the source must reach the target at that address, and both must have the same password',
  });
}
