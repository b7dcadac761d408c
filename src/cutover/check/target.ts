/** Whether the target can take the copy. */
import type { Context } from '../../clients/context.js';
import type { ServerInfo } from '../../clients/server-info.js';
import type { CutoverFinding } from '../../model/cutover.js';
import { counted, formatBytes, formatNumber, sum } from '../../model/quantities.js';
import { allEnded, throwIfStopped } from '../../model/stop.js';
import type { Topology } from '../../model/topology.js';
import { asProblem, KeyCount, problem, warning } from '../../sync/findings.js';
import { scanTarget } from '../../sync/sides.js';
import type { Sides } from '../../sync/sides.js';
import { EMPTIED_HINT } from '../../sync/sources.js';
import type { SourceGroup } from '../../sync/sources.js';
import { readMigratingSlots } from '../../target/client.js';
import type { TargetClient } from '../../target/client.js';
import { HASH_SLOT_COUNT } from '../../target/hash-slots.js';
import { findFollowed, Ledger } from '../../target/ledger.js';
import { FailoverDetector } from '../../target/watch.js';
import { systemClock } from '../../transfer/clock.js';
import type { Page } from '../../transfer/interfaces.js';
import { StepQueue } from '../../transfer/step-queue.js';
import type { StepResult } from '../../transfer/step-queue.js';

/** The memory of an empty server, where INFO does not give it. */
const EMPTY_SERVER_BYTES = 3 * 1024 * 1024;
const LEDGER_BYTES_PER_KEY = 10;
const PAGES_AT_ONCE = 3;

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
    const asking = masters.map(({ info }) => new FailoverDetector(target.access).confirmWithSentinels(info));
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

export async function checkResharding(target: TargetClient): Promise<CutoverFinding[]> {
  if (!target.isCluster) return [];
  const masters = await target.masters();
  const count = (await allEnded(masters.map(({ control }) => readMigratingSlots(control)))).flat().length;
  if (count === 0) return [];
  const message = `the target is moving ${counted(count, 'hash slot')}; the copy follows, and the switch waits while keys move`;
  return [warning('target-resharding', message, 'let the reshard end first', { count })];
}

/** Scans every name on the target. `copies` are those of an earlier run. */
export async function checkExistingKeys(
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
  await StepQueue.run({ clock: systemClock, concurrency: () => PAGES_AT_ONCE }, async (queue) => {
    for await (const page of scanTarget(target, databases)) {
      throwIfStopped(signal);
      await queue.add({ keys: page.keys, run: () => look(page) });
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

interface Tally {
  readonly source: SourceGroup | undefined;
  readonly database: number;
  copies: number;
  readonly lacking: KeyCount;
}

/** Finds groups that have lost their keys since an earlier run copied them. A new run would delete the last copies. */
class EmptiedSources {
  private readonly tallies = new Map<string, Tally>();

  private constructor(
    private readonly sides: Sides,
    /** The groups that are unchanged since an earlier run. A key that they lack was deleted by a client. */
    private readonly followed: readonly (SourceGroup | undefined)[],
  ) {}

  static async start(sides: Sides): Promise<EmptiedSources> {
    return new EmptiedSources(sides, await findFollowed(sides));
  }

  async addCopies(database: number, copies: readonly Buffer[]): Promise<void> {
    for (const batch of this.sides.byOwner(database, copies)) {
      const { source, keys } = batch;
      if (this.followed.includes(source)) continue;
      const name = `${source?.group}/${database}`;
      const tally = this.tallies.get(name) ?? { source, database, copies: 0, lacking: new KeyCount() };
      this.tallies.set(name, tally);
      tally.copies += keys.length;
      tally.lacking.add(await this.sides.absent(batch));
    }
  }

  get findings(): CutoverFinding[] {
    const emptied = [...this.tallies.values()].filter(({ copies, lacking }) => lacking.count > copies / 2);
    return emptied.map(({ source, database, copies, lacking }) => {
      const keys = `${formatNumber(lacking.count)} of the ${counted(copies, 'key')} copied from database ${database}`;
      const loss = source ? `${source.master} was restarted, flushed or replaced, and lacks` : 'no group owns';
      return problem('source-emptied', `${loss} ${keys}; the target still has the copies`, EMPTIED_HINT, lacking);
    });
  }
}
