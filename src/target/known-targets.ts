/** What the coordinator remembers of a product's copies on other deployments, beyond the life of a run. */
import { randomBytes } from 'node:crypto';
import type { KnownTarget, KnownTargets } from '../model/cutover.js';
import type { Cluster } from '../product/cluster.js';
import type { Records } from '../zk-store/records.js';
import type { TargetClient } from './client.js';

const SITE_BYTES = 4;
const MAX_TARGETS = 20;
const IN_HISTORY = /^cut over to (.+)/;

/** Makes up the site's id if it has none. A command that writes no copy does not store that. */
export async function readKnownTargets(cluster: Cluster, { mayStore = false } = {}): Promise<KnownTargets> {
  const records = await cluster.records();
  const stored = await records?.readTargets();
  if (stored !== undefined) return stored;
  const site = randomBytes(SITE_BYTES).toString('hex');
  const made = { site, earlier: records === undefined ? [] : await readEarlierTargets(records), targets: [] };
  if (!mayStore || records === undefined) return made;
  await records.writeTargets(made);
  // Another command may have stored its own just now.
  return (await records.readTargets()) ?? made;
}

/** The site has no id yet, so every cutover on record was made before 2.0. */
async function readEarlierTargets(records: Records): Promise<string[]> {
  const [runs, history] = await Promise.all([records.readRuns(), records.readHistory()]);
  const targets = [
    ...runs.flatMap(({ kind, detail }) => (kind === 'cutover' ? String(detail.target) : [])),
    ...history.flatMap(({ changes }) => IN_HISTORY.exec(changes[0] ?? '')?.[1] ?? []),
  ];
  return [...new Set(targets)];
}

export async function findKnownTarget(cluster: Cluster, target: TargetClient): Promise<KnownTarget | undefined> {
  return (await readKnownTargets(cluster)).targets.find((each) => target.isNamedBy(each.target));
}

/** Call it before the first copy is written. */
export function rememberTarget(cluster: Cluster, entry: KnownTarget): Promise<void> {
  return updateTargets(cluster, (targets) => [entry, ...targets.filter(({ target }) => target !== entry.target)]);
}

export function forgetTarget(cluster: Cluster, target: TargetClient): Promise<void> {
  return updateTargets(cluster, (targets) => targets.filter((each) => !target.isNamedBy(each.target)));
}

async function updateTargets(
  cluster: Cluster,
  edit: (targets: readonly KnownTarget[]) => KnownTarget[],
): Promise<void> {
  const known = await readKnownTargets(cluster);
  await (await cluster.records())?.writeTargets({ ...known, targets: edit(known.targets).slice(0, MAX_TARGETS) });
}
