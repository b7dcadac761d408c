import { diagnose } from '../health/diagnose.js';
import { quorumLossOf } from '../health/findings/coordinator.js';
import { precautions, trashOf } from '../health/findings/precautions.js';
import { observeOnce } from '../health/observer.js';
import type { Change } from '../model/change.js';
import type { ErrorCode } from '../model/error-codes.js';
import { hasCode, messageOf, usage } from '../model/errors.js';
import { FINDING_CODES } from '../model/finding-codes.js';
import { problemsOf } from '../model/finding.js';
import type { Finding } from '../model/finding.js';
import type { Observation } from '../model/observation.js';
import { sum } from '../model/quantities.js';
import { throwIfStopped } from '../model/stop.js';
import { parseChoice } from '../model/user-input.js';
import type { Cluster } from '../product/cluster.js';
import { checkView, countFindings, freeTrashLine } from '../terminal/check.js';
import type { CheckReport } from '../terminal/check.js';
import { changeLines } from '../terminal/plan.js';
import type { Result } from '../terminal/terminal.js';
import type { CliCommand } from './command.js';
import type { Session } from './session.js';

interface Options {
  readonly deep?: boolean;
  readonly fix?: boolean;
  readonly only?: Finding['code'];
}

export function define(command: CliCommand): void {
  command
    .description(
      'Compare the servers, proxies and sentinels with the metadata, and name the command that mends each finding. ' +
        'It exits 5 on a problem, and 0 on warnings alone, such as a move that is running.',
    )
    .option(
      '--deep',
      'also look for keys on a group that does not own their slot, or that key delete has left; scans in full',
    )
    .option('--fix', 'mend what is provably safe, then check again')
    .option('--only <code>', 'with --fix: mend only the findings with this code', (text) =>
      parseChoice(text, FINDING_CODES, '--only'),
    )
    .example('check', 'check --deep --json', 'check --fix --yes')
    .handle(run);
}

async function run(session: Session, { deep = false, fix = false, only }: Options): Promise<Result> {
  if (only !== undefined && !fix) throw usage('usage', '--only goes only with --fix');
  const cluster = await session.cluster();
  if (!fix) return toResult(await check(cluster, deep));
  try {
    return toResult(await fixAndCheck(session, cluster, deep || only === 'trash-keys', only));
  } catch (error) {
    const report = hasCode(error, 'coordinator-lost') ? await check(cluster, false).catch(() => undefined) : undefined;
    if (report?.coordinator?.quorum !== false) throw error;
    cluster.report.warn(messageOf(error));
    return toResult(report);
  }
}

/** `mend` may put right what was seen, and says whether it did. */
async function check(
  cluster: Cluster,
  deep: boolean,
  mend?: (seen: Observation) => Promise<boolean>,
): Promise<CheckReport> {
  try {
    const seen = await observeOnce(cluster, { keys: deep ? 'all' : 'misrouted', config: true, coordinator: true });
    throwIfStopped(cluster.signal);
    if (await mend?.(seen)) return await check(cluster, deep);
    const findings = [...diagnose(seen), ...precautions(seen)];
    return { product: seen.recorded.product, deep, findings, coordinator: seen.coordinator ?? null };
  } catch (error) {
    const loss = quorumLossOf(error);
    if (loss === undefined) throw error;
    return { product: cluster.settings.product ?? 'the product', deep: false, ...loss };
  }
}

async function fixAndCheck(
  session: Session,
  cluster: Cluster,
  deep: boolean,
  only: Options['only'],
): Promise<CheckReport> {
  const { repair } = await import('../repair/fixes.js');
  const dryRun = session.options.dryRun === true;
  const { changes, skipped, redirected } = await repair(cluster, {
    dryRun,
    only,
    review: session.page?.review,
    confirm: (fixes) => confirm(session, fixes),
  });
  if (!deep || (only ?? 'trash-keys') !== 'trash-keys')
    return { ...(await check(cluster, deep || (redirected && !dryRun))), dryRun, changes, skipped };
  let freed = 0;
  const report = await check(cluster, deep, async (seen) => {
    freed = sum([...seen.keyCounts.keys()].map((address) => trashOf(seen, address).length));
    if (freed === 0 || dryRun) return false;
    await session.confirm(({ style }) => freeTrashLine(style.yellow('will'), freed));
    const { freeTrash } = await import('../repair/trash.js');
    await freeTrash(cluster, seen);
    return true;
  });
  return { ...report, dryRun, changes, skipped, freed };
}

/** Says whether a person was asked. */
async function confirm(session: Session, changes: readonly Change[]): Promise<boolean> {
  await session.confirm(({ style }) => changeLines(style.yellow('will'), changes));
  return !session.options.yes;
}

function toResult(report: CheckReport): Result {
  const { product, findings, changes, dryRun, freed = 0 } = report;
  const [first] = problemsOf(findings);
  const error = first && {
    code: 'problems-found' satisfies ErrorCode,
    message: `${product} has ${countFindings(findings)}`,
    hint: first.hint,
  };
  const changed = changes && !dryRun && changes.length + freed > 0;
  return {
    json: {
      ok: error === undefined,
      /** If there is a problem. Its code is `problems-found`. */
      error,
      /** Only with `--fix`. */
      changed,
      ...report,
    },
    text: (screen) => checkView(screen, report),
    exitCode: error && 5,
  };
}
