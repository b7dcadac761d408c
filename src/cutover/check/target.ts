/** Whether the target can take the copy. */
import type { Context } from '../../clients/context.js';
import type { ServerInfo } from '../../clients/server-info.js';
import type { CutoverFinding } from '../../model/cutover-report.js';
import { counted, formatBytes, sum } from '../../model/quantities.js';
import { allEnded, throwIfStopped } from '../../model/stop.js';
import type { Topology } from '../../model/topology.js';
import { systemClock } from '../../transfer/clock.js';
import type { Page } from '../../transfer/interfaces.js';
import { Pipeline } from '../../transfer/pipeline.js';
import type { StepResult } from '../../transfer/pipeline.js';
import type { Sides } from '../sides.js';
import { HASH_SLOT_COUNT } from '../target/hash-slots.js';
import { Ledger } from '../target/ledger.js';
import { scanTarget } from '../target/reading.js';
import { readMigratingSlots } from '../target/slot-map.js';
import { Successors } from '../target/successors.js';
import type { Target } from '../target/target.js';
import { EmptiedSources } from './emptied.js';
import { asProblem, KeyCount, problem, warning } from './findings.js';

/** What a server that cannot tell uses with no keys. */
const EMPTY_SERVER_BYTES = 3 * 1024 * 1024;
const LEDGER_BYTES_PER_KEY = 10;
const PAGES_AT_ONCE = 3;

/** A problem here makes the other checks pointless. */
export async function checkNodes({ remotes }: Context, topology: Topology, target: Target): Promise<CutoverFinding[]> {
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
    } else if (!(parseInt(info.version) >= 5)) {
      findings.push(
        problem(
          'target-too-old',
          `the target ${address} runs version ${info.version}`,
          'use Redis 5 or later, or Valkey',
        ),
      );
    }
  }
  if (!target.isCluster && findings.length === 0) {
    const asking = masters.map(({ info }) => new Successors(target.access).confirmWithSentinels(info));
    await allEnded(asking).catch((error: unknown) => findings.push(asProblem(error)));
  }
  const count = target.owners.filter((owner) => owner === undefined).length;
  if (count === 0) return findings;
  const message = `no master of the target serves ${counted(count, 'hash slot')} of ${HASH_SLOT_COUNT}`;
  return [
    ...findings,
    problem('slots-uncovered', message, 'assign them there, as with redis-cli --cluster fix', { count }),
  ];
}

export async function checkLayout(target: Target): Promise<CutoverFinding[]> {
  if (!target.isCluster) return [];
  const masters = await target.masters();
  const count = (await allEnded(masters.map(({ control }) => readMigratingSlots(control)))).flat().length;
  if (count === 0) return [];
  const message = `the target is moving ${counted(count, 'hash slot')}; the copy follows, and the switch waits while keys move`;
  return [warning('target-resharding', message, 'let the reshard end first', { count })];
}

/** Scans every name on the target. `copies` are those of an earlier run. */
export async function checkKeysThere(
  { signal }: Context,
  sides: Sides,
  { allowEviction, allowEmptied }: { readonly allowEviction: boolean; readonly allowEmptied: boolean },
): Promise<{ findings: CutoverFinding[]; copies: number }> {
  const { target, databases } = sides;
  const [foreign, conflicting] = [new KeyCount(), new KeyCount()];
  let copies = 0;
  const emptied = await EmptiedSources.start(sides);
  const ledgers = new Map<number, Ledger>();
  const look = async ({ database, keys }: Page): Promise<StepResult> => {
    const ledger = ledgers.get(database) ?? new Ledger(target, databases.onTarget(database));
    ledgers.set(database, ledger);
    const claimed = new Set(await ledger.claimed(keys));
    copies += claimed.size;
    await emptied.addCopies(database, [...claimed]);
    const unclaimed = keys.filter((key) => !claimed.has(key));
    for (const batch of sides.byOwner(database, unclaimed)) {
      const absent = new Set(await sides.absent(batch));
      foreign.add([...absent]);
      conflicting.add(batch.keys.filter((key) => !absent.has(key)));
    }
    return { done: keys.length };
  };
  await Pipeline.run({ clock: systemClock, width: () => PAGES_AT_ONCE }, async (pipeline) => {
    for await (const page of scanTarget(target, databases)) {
      throwIfStopped(signal);
      await pipeline.add({ keys: page.keys, run: () => look(page) });
    }
  });

  const findings = allowEmptied ? emptied.findings.map(asAccepted) : emptied.findings;
  if (conflicting.count > 0) {
    const message = `the target has ${counted(conflicting.count, 'key')} of the same name as on Codis, which no cutover under way put there`;
    findings.push(
      problem(
        'key-conflict',
        message,
        'they are never overwritten: rename or delete them there, or use an empty target',
        conflicting,
      ),
    );
  }
  if (foreign.count > 0) {
    const message = `the target has ${counted(foreign.count, 'key')} of its own`;
    findings.push(
      allowEviction
        ? problem(
            'target-not-empty',
            `${message}, which --allow-eviction could cost it`,
            'use an empty target, or leave out --allow-eviction',
            foreign,
          )
        : warning('target-not-empty', message, 'they are left alone, and cutover verify counts them as extra', foreign),
    );
  }
  return { findings, copies };
}

function asAccepted({ code, message, count, examples }: CutoverFinding): CutoverFinding {
  return warning(code, `${message}, which a run deletes`, 'to keep them, leave out --allow-emptied', {
    count,
    examples,
  });
}

/** An estimate: keys are taken to spread evenly over the hash slots, and to need as much memory as on Codis. */
export async function checkMemory(sides: Sides, copies: number, allowEviction: boolean): Promise<CutoverFinding[]> {
  const { sources, target, databases } = sides;
  const infos = sources.map(({ info }) => info);
  const allKeys = sum(infos.flatMap(({ keyspace }) => [...keyspace.values()]));
  const bytesPerKey = sum(infos.map(dataBytes)) / Math.max(1, allKeys) + LEDGER_BYTES_PER_KEY;
  const needed = Math.max(0, databases.countKeys(infos) - copies) * bytesPerKey;
  return (await target.masters()).flatMap(({ address, info }) => {
    if (info.maxMemory === 0) return [];
    const share = (needed * target.owners.filter((owner) => owner === address).length) / HASH_SLOT_COUNT;
    const policy = info.fields.get('maxmemory_policy') ?? 'noeviction';
    const free = Math.max(0, info.maxMemory - info.usedMemory);
    if (share > free) {
      const message = `the target ${address} needs about ${formatBytes(share)} for its keys, and has ${formatBytes(free)} free`;
      const finding = allowEviction && policy !== 'noeviction' ? warning : problem;
      return [
        finding(
          'target-full',
          message,
          'give the target more memory or more masters; for a cache that evicts, add --allow-eviction',
        ),
      ];
    }
    if (policy === 'noeviction') return [];
    const message = `the target ${address} evicts keys when it is full (${policy}), and the run stops if it does`;
    return [warning('target-evicts', message, 'leave it room to grow, or set its maxmemory-policy to noeviction')];
  });
}

function dataBytes({ usedMemory, fields }: ServerInfo): number {
  const backlog = fields.get('repl_backlog_active') === '1' ? fields.get('repl_backlog_size') : 0;
  const idle = Number(fields.get('used_memory_startup') ?? EMPTY_SERVER_BYTES);
  return Math.max(0, usedMemory - idle - Number(fields.get('mem_replication_backlog') ?? backlog));
}
