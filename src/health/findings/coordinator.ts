/** Findings about the coordinator's ensemble. Proxies serve without it, but nothing can be changed. */
import { COORDINATOR_NAMES, CoordinatorLostError, hasLostQuorum } from '../../model/coordinator.js';
import type { CoordinatorStatus } from '../../model/coordinator.js';
import type { Finding } from '../../model/finding.js';

interface QuorumLoss {
  readonly coordinator: CoordinatorStatus;
  readonly findings: readonly Finding[];
}

export function coordinatorFindings({ coordinator }: { readonly coordinator?: CoordinatorStatus }): Finding[] {
  if (coordinator === undefined) return [];
  const name = COORDINATOR_NAMES[coordinator.kind];
  const down = coordinator.members.filter(({ state }) => state !== 'up');
  if (coordinator.quorum) {
    return down.map(({ address, error }) => ({
      code: 'coordinator-member-down',
      severity: 'warning',
      address,
      message: `${name} member ${address} is down: ${error}`,
      hint: 'bring it back before the loss of another costs the quorum; then: codis-admin check',
    }));
  }
  const unreachable = down.filter(({ state }) => state === 'unreachable').map(({ address }) => address);
  const cause = unreachable.length > 0 ? `, with no answer from ${unreachable.join(', ')}` : '';
  const effect = 'proxies that are online go on serving, but none can come online, and nothing can be changed';
  const message = `${name} has no quorum${cause}: ${effect}`;
  const hint = 'start a majority of its members, and see that they reach each other; then: codis-admin check';
  return [{ code: 'coordinator-no-quorum', severity: 'problem', message, hint }];
}

/** The findings for a product whose metadata could not be read, if the cause was a lost quorum. */
export function quorumLossOf(error: unknown): QuorumLoss | undefined {
  if (!(error instanceof CoordinatorLostError) || !hasLostQuorum(error.coordinator)) return undefined;
  return { coordinator: error.coordinator, findings: coordinatorFindings(error) };
}
