/** `cutover check`, which is also the first step of a run. It writes only probe keys, and only to the target. */
import { describeSlots } from '../../model/change.js';
import { refuseIfCutOver } from '../../model/cutover.js';
import type { CutoverFinding, StrayChoice } from '../../model/cutover.js';
import { allEnded } from '../../model/stop.js';
import { slotsOwnedBy, UNASSIGNED } from '../../model/topology.js';
import type { Topology } from '../../model/topology.js';
import type { Cluster } from '../../product/cluster.js';
import { readSources, unfinishedMoveError } from '../../product/sources.js';
import type { SourceGroup } from '../../product/sources.js';
import { checkServerCommands, checkWrites } from '../../sync/check-commands.js';
import { checkDatabases } from '../../sync/check-databases.js';
import { checkNodes, checkResharding } from '../../sync/check-target.js';
import { checkExistingKeys } from '../../sync/existing-keys.js';
import { asProblem, asWarning, problem, warning } from '../../sync/findings.js';
import { checkMemory } from '../../sync/memory.js';
import { Sides } from '../../sync/sides.js';
import { Strays } from '../../sync/strays.js';
import { checkValues } from '../../sync/values.js';
import { TargetClient } from '../../target/client.js';
import { Databases } from '../../target/databases.js';
import type { TargetAccess } from '../../target/node.js';
import { refuseFunctionConflicts } from '../functions.js';
import { checkClientCommands, checkTags } from './applications.js';
import { checkDashboard, checkForward, checkProxies } from './switch.js';

export interface CheckRequest {
  readonly access: TargetAccess;
  readonly database: number | undefined;
  readonly forward: string | undefined;
  readonly strays: StrayChoice | undefined;
  readonly allowEviction: boolean;
  readonly allowEmptied: boolean;
  /** `report` is the command, which also scans every name on Codis. `copy` leaves the switch for later. */
  readonly purpose: 'report' | 'copy' | 'switch';
}

export interface CheckResult {
  readonly findings: readonly CutoverFinding[];
  /** That would be copied; null if a problem kept them from being counted. */
  readonly keys: number | null;
  /** No earlier run has left copies on the target. */
  readonly isFirstCopy: boolean;
  /** The target has keys of its own. */
  readonly isShared: boolean;
  /** As they were checked. */
  readonly sources: readonly SourceGroup[];
}

export async function checkCutover(cluster: Cluster, topology: Topology, request: CheckRequest): Promise<CheckResult> {
  refuseIfCutOver(topology, 'begin a cutover');
  const findings: CutoverFinding[] = [];
  const note = (error: unknown): undefined => void findings.push(asProblem(error));
  const [dashboard, sources, target] = await Promise.all([
    checkDashboard(cluster, topology.product),
    readSources(cluster.remotes, topology).catch(note),
    TargetClient.open(request.access).catch(note),
  ]);
  try {
    findings.unshift(...(request.purpose === 'switch' ? dashboard : dashboard.map(asWarning)));
    findings.push(...checkSlots(topology, sources), ...(target ? await checkNodes(cluster, topology, target) : []));
    const isBlocked = findings.some(({ code, severity }) => severity === 'problem' && code !== 'dashboard-running');
    if (sources === undefined || target === undefined || isBlocked)
      return { findings, keys: null, isFirstCopy: false, isShared: false, sources: [] };
    const databases = Databases.choose(request.database, target);
    const result = await Sides.use(cluster, { sources, target, databases }, (sides) =>
      checkSides(cluster, topology, request, sides),
    );
    return { ...result, findings: [...findings, ...result.findings] };
  } finally {
    target?.close();
  }
}

function checkSlots(topology: Topology, sources: readonly SourceGroup[] = []): CutoverFinding[] {
  const move = unfinishedMoveError(topology);
  const findings = move === undefined ? [] : [asProblem(move)];
  for (const { master } of sources.filter(({ info }) => info.fields.has('pika_version'))) {
    findings.push(
      problem('unsupported-server', `${master} is Pika, whose writes cannot be followed`, "use Pika's own tools"),
    );
  }
  const unassigned = slotsOwnedBy(topology, UNASSIGNED);
  if (unassigned.length === 0) return findings;
  const finding = unassigned.length === topology.slots.length ? problem : warning;
  const message = `no group owns ${describeSlots(unassigned)}, so their keys are not copied`;
  return [...findings, finding('slots-unassigned', message, 'codis-admin check --deep', { count: unassigned.length })];
}

async function checkSides(
  cluster: Cluster,
  topology: Topology,
  request: CheckRequest,
  sides: Sides,
): Promise<CheckResult> {
  const { purpose, forward, allowEviction } = request;
  let [isFirstCopy, isShared] = [false, false];
  const strays = new Strays(sides, request.strays);
  const checks = [
    checkDatabases(sides),
    checkWrites(sides),
    checkValues(cluster, sides),
    checkServerCommands(cluster, sides),
    strays.scan(cluster.signal).then(() => strays.findings),
    checkExistingKeys(cluster, sides, request).then(async ({ findings, copies, foreign }) => {
      [isFirstCopy, isShared] = [copies === 0, foreign > 0];
      return [...findings, ...(await checkMemory(sides, copies, allowEviction))];
    }),
    checkResharding(sides.target),
    checkProxies(cluster, topology, sides.sources).then((found) => (purpose === 'copy' ? found.map(asWarning) : found)),
    ...(forward === undefined ? [] : [checkForward(cluster, topology, sides, forward)]),
    checkClientCommands(cluster, topology, sides),
    refuseFunctionConflicts(cluster, sides).then(() => []),
    ...(purpose === 'report' ? [checkTags(cluster, sides)] : []),
  ];
  const findings = await allEnded(checks.map((check) => check.catch((error: unknown) => [asProblem(error)])));
  return {
    findings: findings.flat(),
    keys: sides.databases.countKeys(sides.sources.map(({ info }) => info)),
    isFirstCopy,
    isShared,
    sources: sides.sources,
  };
}
