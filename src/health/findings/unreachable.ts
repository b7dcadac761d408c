import type { Finding } from '../../model/finding.js';
import type { ObservationFailure } from '../../model/observation.js';

/** The finding for a component that did not answer. One that refuses the password is alive, and gets another hint. */
export function unreachableFinding(
  silence: ObservationFailure,
  ifDead: Omit<Finding, 'severity' | 'message'>,
): Finding {
  const finding: Finding = { ...ifDead, severity: 'problem', message: silence.error };
  if (silence.state === 'unreachable') return finding;
  return {
    ...finding,
    code: 'auth-failed',
    hint: "codis-admin check --auth PASSWORD, with the product's product_auth",
  };
}
