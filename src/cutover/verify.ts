/** `cutover verify`: compares Codis with a target, whoever made the copy. It changes nothing. */
import type { Cluster } from '../edit/cluster.js';
import type { Comparison, StrayChoice } from '../model/cutover-report.js';
import { cutoverOf, withoutCutover } from '../model/cutover.js';
import { hasCode } from '../model/errors.js';
import { counted, sum } from '../model/quantities.js';
import { Meter } from '../run/meter.js';
import { describeFinding } from './check/findings.js';
import { Pass } from './compare/pass.js';
import { Databases } from './databases.js';
import { Sides } from './sides.js';
import { confirmSameSources, moveInTheWay, readSources } from './sources.js';
import type { SourceGroup } from './sources.js';
import { Strays } from './strays.js';
import type { TargetAccess } from './target/node.js';
import { Target } from './target/target.js';

const MOST_PASSES = 3;

export interface Verification extends Comparison {
  /** Keys in the databases that a cluster has no place for. They count as missing unless `--database` was given. */
  readonly inOtherDatabases: number;
  /** Keys on a group that does not own their slot. They are compared like any other, unless they are to be left. */
  readonly strays: number;
}

export interface VerifyOptions {
  readonly database?: number;
  readonly strays?: StrayChoice;
}

export async function verifyCopy(
  cluster: Cluster,
  access: TargetAccess,
  options: VerifyOptions,
): Promise<Verification> {
  for (let pass = 1; ; pass++) {
    try {
      return await compareOnce(cluster, access, options);
    } catch (error) {
      if (pass === MOST_PASSES || !hasCode(error, 'target-changed', 'target-resharded', 'sources-changed')) throw error;
      cluster.report.note(`${error.message}; comparing again`);
    }
  }
}

async function compareOnce(cluster: Cluster, access: TargetAccess, options: VerifyOptions): Promise<Verification> {
  const { settings, remotes, report, signal } = cluster;
  const { database } = options;
  const sources = await settledSources(cluster);
  const target = await Target.open(access);
  try {
    const databases = new Databases(database, target.isCluster);
    const infos = sources.map(({ info }) => info);
    const meter = new Meter(report);
    meter.expectPhases(['verify']);
    meter.enter('verify');
    meter.expect(0, databases.countKeys(infos));
    const found = await Sides.use(cluster, { sources, target, databases }, async (sides) => {
      const strays = new Strays(sides, options.strays ?? 'copy');
      const differences = await new Pass({ settings, remotes, report, signal, meter }, sides, strays).run();
      for (const finding of strays.findings) report.warn(describeFinding(finding));
      // The target cannot equal two keys of one name.
      const different = differences.different + sum(strays.problems.map(({ count = 0 }) => count));
      return { ...differences, different, strays: strays.count };
    });
    meter.enter('done');
    confirmSameSources(sources, await settledSources(cluster));
    let inOtherDatabases = 0;
    for (const [other, keys] of databases.leftBehind(infos)) {
      report.warn(
        `database ${other} has ${counted(keys, 'key')}, and is not compared; --database chooses the one that is`,
      );
      inOtherDatabases += keys;
    }
    return { ...found, missing: found.missing + (database === undefined ? inOtherDatabases : 0), inOtherDatabases };
  } finally {
    target.close();
  }
}

async function settledSources(cluster: Cluster): Promise<SourceGroup[]> {
  const topology = await cluster.read();
  const cutover = cutoverOf(topology);
  if (cutover !== undefined) {
    cluster.report.note(`the product was cut over at ${cutover.switched_at}, so writes since then show as differences`);
  }
  const move = moveInTheWay(topology);
  if (move !== undefined) throw move;
  return readSources(cluster.remotes, withoutCutover(topology));
}
