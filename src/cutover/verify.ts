/** `cutover verify`: compares Codis with a target, whoever made the copy. It changes nothing. */
import type { Cluster } from '../cluster/cluster.js';
import { Meter } from '../live/meter.js';
import { cutoverOf, withoutCutover } from '../model/cutover.js';
import type { Comparison } from '../model/cutover-report.js';
import { failed, hasCode } from '../model/errors.js';
import { counted } from '../model/quantities.js';
import { Pass } from './compare/pass.js';
import { patientJudge } from './compare/patient-judge.js';
import { Sides } from './compare/sides.js';
import { Databases } from './databases.js';
import { moveInTheWay, readSources, sameSources } from './sources.js';
import type { Source } from './sources.js';
import type { TargetAccess } from './target/node.js';
import { Target } from './target/target.js';

const MOST_PASSES = 3;

export interface Verification extends Comparison {
  /** Keys in the databases that a cluster has no place for. They count as missing unless `--database` was given. */
  readonly inOtherDatabases: number;
}

export async function verifyCopy(
  cluster: Cluster,
  access: TargetAccess,
  database: number | undefined,
): Promise<Verification> {
  for (let pass = 1; ; pass++) {
    try {
      return await compareOnce(cluster, access, database);
    } catch (error) {
      if (pass === MOST_PASSES || !hasCode(error, 'target-changed', 'target-resharded', 'sources-changed')) throw error;
      cluster.report.note(`${error.message}; comparing again`);
    }
  }
}

async function compareOnce(
  cluster: Cluster,
  access: TargetAccess,
  database: number | undefined,
): Promise<Verification> {
  const { settings, remotes, report, signal } = cluster;
  const sources = await settledSources(cluster);
  const target = await Target.open(access);
  try {
    const databases = new Databases(database, target.isCluster);
    const infos = sources.map(({ info }) => info);
    const meter = new Meter(report);
    meter.expectPhases(['verify']);
    meter.enter('verify');
    meter.expect(0, databases.countKeys(infos));
    const found = await Sides.use(cluster, { sources, target, databases }, (sides) =>
      new Pass({ settings, remotes, report, signal, meter }, sides, patientJudge(sides, signal)).run(),
    );
    meter.enter('done');
    if (!sameSources(sources, await settledSources(cluster))) {
      throw failed('sources-changed', 'a slot or a group changed its master during the comparison', {
        hint: 'run the command again',
      });
    }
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

async function settledSources(cluster: Cluster): Promise<Source[]> {
  const topology = await cluster.read();
  const cutover = cutoverOf(topology);
  if (cutover !== undefined) {
    cluster.report.note(`the product was cut over at ${cutover.switched_at}, so writes since then show as differences`);
  }
  const move = moveInTheWay(topology);
  if (move !== undefined) throw move;
  return readSources(cluster.remotes, withoutCutover(topology));
}
