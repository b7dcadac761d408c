/** Whether the target can take the copy. */
import type { Context } from '../clients/context.js';
import type { CutoverFinding } from '../model/cutover.js';
import { counted } from '../model/quantities.js';
import { allEnded } from '../model/stop.js';
import type { Topology } from '../model/topology.js';
import { asProblem, problem, warning } from './findings.js';
import type { TargetClient } from '../target/client.js';
import { readMigratingSlots } from '../target/slot-map.js';
import { FailoverDetector } from '../target/watch.js';

/** A problem here makes the other checks pointless. */
export async function checkNodes(
  { remotes }: Context,
  topology: Topology,
  target: TargetClient,
): Promise<CutoverFinding[]> {
  const findings: CutoverFinding[] = [];
  const masters = await target.masters();
  const members = topology.groups.flatMap(({ servers }) => servers.map(({ server }) => remotes.info(server, 'server')));
  const ownIds = (await Promise.allSettled(members)).map((each) => each.status === 'fulfilled' && each.value.runId);
  for (const { address, info } of masters) {
    if (info.runId !== '' && ownIds.includes(info.runId)) {
      findings.push(
        problem(
          'target-is-codis',
          `${address} is a server of this product, or a proxy before one`,
          'give the URL of the new cluster',
        ),
      );
    } else if (!info.isMaster) {
      findings.push(problem('target-is-replica', `the target ${address} is a replica`, 'give the URL of its master'));
    } else if (target.kind !== 'codis' && !(parseInt(info.version) >= 5)) {
      findings.push(
        problem(
          'target-too-old',
          `the target ${address} runs version ${info.version}`,
          'use Redis 5 or later, or Valkey',
        ),
      );
    }
  }
  if (target.kind === 'server' && findings.length === 0) {
    const asking = masters.map(({ info }) => new FailoverDetector(target.access).confirmWithSentinels(info));
    await allEnded(asking).catch((error: unknown) => findings.push(asProblem(error)));
  }
  const count = target.owners.filter((owner) => owner === undefined).length;
  if (count === 0) return findings;
  const message = `no master of the target serves ${counted(count, 'hash slot')} of ${target.sharding.count}`;
  return [
    ...findings,
    problem('slots-uncovered', message, 'assign them there, as with redis-cli --cluster fix', { count }),
  ];
}

export async function checkResharding(target: TargetClient): Promise<CutoverFinding[]> {
  if (!target.isCluster) return [];
  const masters = await target.masters();
  const count = (await allEnded(masters.map(({ control }) => readMigratingSlots(control)))).flat().length;
  if (count === 0) return [];
  const message = `the target is moving ${counted(count, 'hash slot')}; the copy follows, and the switch waits while keys move`;
  return [warning('target-resharding', message, 'let the reshard end first', { count })];
}
