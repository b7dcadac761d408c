/** `cutover run`: checks, then copies and follows under a run record, until the switch. */
import type { Cluster } from '../edit/cluster.js';
import { withHistory } from '../edit/history.js';
import type { SwitchResult } from '../model/cutover-report.js';
import { cutoverOf, refuseIfCutOver } from '../model/cutover.js';
import { withoutBlanks } from '../model/run.js';
import { describeFinding, refuseProblems } from './check/findings.js';
import { checkCutover } from './check/index.js';
import type { CheckResult } from './check/index.js';
import { finishEarlierSwitch } from './control.js';
import { Runner } from './follow/runner.js';
import type { RunRequest } from './follow/runner.js';
import { loadProduct, readCutoverRuns, recordsOf, refuseOtherRuns } from './records.js';
import { freeProxies } from './switch/routes.js';
import { formatTargetUrl } from './target/url.js';

/** A dry run gives what the checks found. */
export async function runCutover(
  cluster: Cluster,
  request: RunRequest,
  dryRun: boolean,
): Promise<SwitchResult | CheckResult> {
  const { access, database, forward, allowEmptied } = request;
  const name = formatTargetUrl(access.url);
  const [topology, runs] = await Promise.all([loadProduct(cluster), readCutoverRuns(recordsOf(cluster))]);
  refuseOtherRuns(runs);
  if (cutoverOf(topology)?.target === name)
    return finishEarlierSwitch(cluster, topology, { forward, dryRun, acceptLoss: request.pacing.acceptLoss }, access);
  refuseIfCutOver(topology, `copy to ${name}`);
  // First, since clients may be waiting.
  if (!dryRun) await freeProxies(cluster, topology);

  const earlier = runs.find(({ detail }) => detail.target === name);
  const pacing = { ...earlier?.pace, ...withoutBlanks(request.pacing) };
  const [purpose, allowEviction] = [request.switches ? 'switch' : 'copy', pacing.allowEviction === true] as const;
  const checked = await checkCutover(cluster, topology, {
    access,
    strays: request.strays,
    database,
    forward,
    allowEviction,
    allowEmptied,
    purpose,
  });
  refuseProblems(checked.findings);
  for (const finding of checked.findings) cluster.report.warn(describeFinding(finding));
  if (dryRun) return checked;
  return withHistory(cluster, [`cut over to ${name}`], () =>
    new Runner(cluster, { ...request, pacing }, checked, earlier?.progress.percent).toTheEnd(),
  );
}
