/** Whether the target has each database in which the source has keys. */
import { isReplyError } from '../clients/redis.js';
import type { CutoverFinding } from '../model/cutover.js';
import { counted, sum } from '../model/quantities.js';
import { allEnded } from '../model/stop.js';
import { KeyCount, problem, warning } from './findings.js';
import type { Sides } from './sides.js';

/** A problem, unless the operator has chosen the database. */
export async function checkDatabases(sides: Sides, latest = sides.sources): Promise<CutoverFinding[]> {
  const { sources, databases } = sides;
  const left = databases.leftBehind(latest.map(({ info }) => info));
  const [first] = left.keys();
  if (first === undefined) return checkLastDatabase(sides);
  const found = new KeyCount();
  for (const source of sources.filter(({ info }) => info.keyspace.has(first))) {
    const key = await sides.connection(source).callIn(first, ['RANDOMKEY']);
    if (Buffer.isBuffer(key)) found.add([key]);
  }
  const details = { count: sum(left.values()), examples: found.examples };
  const where = [...left].map(([database, keys]) => `database ${database} has ${counted(keys, 'key')}`).join(', ');
  if (databases.chosen !== undefined) {
    const message = `only database ${databases.chosen} is copied, and ${where}`;
    return [warning('other-databases', message, 'those keys are not copied; move any that you need', details)];
  }
  const hint = 'move those keys to database 0; or copy one database with --database N, and leave the rest on Codis';
  return [problem('other-databases', `Redis Cluster has only database 0, and ${where}`, hint, details)];
}

async function checkLastDatabase({ sources, target, databases }: Sides): Promise<CutoverFinding[]> {
  const last = databases.onTarget(databases.inUse(sources.map(({ info }) => info)).at(-1) ?? 0);
  try {
    await allEnded((await target.masters()).map((node) => node.writer(last)));
    return [];
  } catch (error) {
    if (!isReplyError(error, /DB index/i)) throw error;
    const hint = `raise ${target.isCluster ? 'cluster-databases' : 'databases'} there, or copy one with --database N`;
    return [
      problem('other-databases', `${target.describe()} has no database ${last}, in which the source has keys`, hint),
    ];
  }
}
