/** A product that has been cut over. Its old servers may be shut down at any time, and that is no problem. */
import { isReopened, REOPENED, unfinishedCutover } from '../../model/cutover.js';
import type { Finding } from '../../model/finding.js';
import type { Observation } from '../../model/observation.js';

export function isSeenReopened({ recorded, proxies }: Observation): boolean {
  return isReopened(
    recorded,
    proxies.filter((proxy) => proxy.state === 'up'),
  );
}

export function cutoverFindings(seen: Observation): Finding[] {
  const { recorded, servers } = seen;
  const { cutover } = recorded.journal;
  if (cutover === undefined) return [];
  if (isSeenReopened(seen)) return [{ code: 'cutover-unfinished', severity: 'problem', ...REOPENED }];
  const unfinished = unfinishedCutover(recorded);
  if (unfinished !== undefined) {
    const message = `\`${unfinished}\` was cut short, so the proxies and the metadata may disagree`;
    return [{ code: 'cutover-unfinished', severity: 'problem', message, hint: `codis-admin ${unfinished}` }];
  }
  const { target, switched_at, forward } = cutover;
  const routes = forward ? `its proxies forward to ${forward.address}` : 'its slots are offline';
  const finding: Finding = {
    code: 'cut-over',
    severity: 'warning',
    message: `the product was cut over to ${target} at ${switched_at}, and ${routes}`,
    hint: 'point the clients at the target; to reopen Codis without the writes made since: codis-admin cutover undo',
  };
  const answer = forward && servers.get(forward.address);
  // A cluster-aware proxy may refuse INFO, which is an answer.
  if (forward === undefined || answer?.state !== 'unreachable' || answer.cause !== 'no-connection') return [finding];
  const { address, group } = forward;
  const hint = 'bring it back: the proxies send it every request';
  return [{ code: 'server-unreachable', severity: 'problem', group, address, message: answer.error, hint }, finding];
}
