/** The one diagnosis behind `status`, `check` and `check --fix`. */
import { problemsOf } from '../../model/finding.js';
import type { Finding } from '../../model/finding.js';
import type { Observation } from '../../model/observation.js';
import { coordinatorFindings } from './coordinator.js';
import { cutoverFindings } from './cutover.js';
import { withSafeFixes } from './fixes.js';
import { strayKeys } from './keys.js';
import { corruptNodes, groupRecords, loopbackAddresses, staleLock, unservedSlots } from './metadata.js';
import { leftCopies, moveFindings } from './moves.js';
import { jodisFindings, proxyFindings, tooFewProxies } from './proxies.js';
import { sentinelFindings } from './sentinels.js';
import { duplicateServers, serverFindings, unrecordedFailovers } from './servers.js';

const EXAMINATIONS = [
  coordinatorFindings,
  corruptNodes,
  staleLock,
  unrecordedFailovers,
  serverFindings,
  duplicateServers,
  unservedSlots,
  proxyFindings,
  groupRecords,
  moveFindings,
  leftCopies,
  jodisFindings,
  sentinelFindings,
  strayKeys,
  loopbackAddresses,
  tooFewProxies,
];

const AFTER_CUTOVER = [coordinatorFindings, corruptNodes, staleLock, cutoverFindings, proxyFindings, jodisFindings];

/** Problems come before warnings. */
export function diagnose(seen: Observation): Finding[] {
  const examinations = seen.recorded.journal.cutover === undefined ? EXAMINATIONS : AFTER_CUTOVER;
  const findings = withSafeFixes(
    seen,
    examinations.flatMap((examine) => examine(seen)),
  );
  return [...problemsOf(findings), ...findings.filter(({ severity }) => severity === 'warning')];
}
