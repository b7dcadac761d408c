import { Option } from 'commander';
import { planResyncs } from '../edit/proxy.js';
import { usage } from '../model/errors.js';
import { counted, formatBytes } from '../model/quantities.js';
import { ALL_SLOTS } from '../model/slots.js';
import { parseGroupId } from '../model/topology.js';
import { describeValue, normalizeInput, splitList } from '../model/user-input.js';
import { parseWeight } from '../model/weights.js';
import type { Weights } from '../model/weights.js';
import type { HeavySlot } from '../plan/balance.js';
import { measureSlots } from '../plan/live/slot-loads.js';
import { planRebalance } from '../plan/slot-requests.js';
import type { Rebalance } from '../plan/slot-requests.js';
import { balanceTable, groupBalances } from '../terminal/plan.js';
import type { SlotLoads } from '../terminal/plan.js';
import type { Result } from '../terminal/terminal.js';
import type { CliCommand } from './command.js';
import type { Session } from './session.js';
import { chosenPacing, withPacingOptions } from './shared-options.js';
import type { PacingOptions } from './shared-options.js';

interface Options extends PacingOptions {
  readonly by?: 'slots' | 'keys' | 'memory';
  readonly weight?: Weights;
  readonly threshold?: number;
}

const DEFAULT_THRESHOLD_PERCENT = 5;

export function define(command: CliCommand): void {
  command
    .description(
      'Move as few slots as it takes to give each group its share. Slots with no group are shared out too. ' +
        'A drained group gets none until it is given a weight.',
    )
    .addOption(new Option('--by <measure>', 'what to even out (default: slots)').choices(['slots', 'keys', 'memory']))
    .option('--weight <gid=weight>', "a group's share (default: 1; 0 drains it); repeat for more groups", addWeights)
    .option(
      '--threshold <percent>',
      `by keys or memory: move nothing while every group is this near its share (default: ${DEFAULT_THRESHOLD_PERCENT})`,
      parsePercent,
    );
  withPacingOptions(command)
    .example(
      'rebalance --dry-run',
      'rebalance --weight 3=2 --batch 25 --pause 30s --yes',
      'rebalance --by memory --threshold 10',
    )
    .handle(run);
}

async function run(session: Session, options: Options): Promise<Result> {
  const { by = 'slots', weight = new Map<number, number>(), threshold = DEFAULT_THRESHOLD_PERCENT } = options;
  if (by === 'slots' && options.threshold !== undefined) {
    throw usage('usage', '--threshold goes only with --by keys or --by memory');
  }
  const unit = by === 'keys' ? 'keys' : 'bytes';
  const cluster = await session.cluster();
  let loads: SlotLoads | undefined;
  let rebalance: Rebalance | undefined;
  return session.edit({
    ask: true,
    pacing: chosenPacing(options),
    unchanged: by === 'slots' ? 'each group has its share of the slots' : `no move is worth making, by ${by}`,
    async plan(topology) {
      if (by !== 'slots') loads = { unit, figures: await measureSlots(cluster, topology, unit) };
      rebalance = planRebalance(topology, weight, loads && { loads: loads.figures, threshold: threshold / 100 });
      if (rebalance.heavySlot) cluster.report.warn(describeHeavySlot(rebalance.heavySlot, unit, threshold));
      return rebalance.changes.length > 0 ? rebalance.changes : planResyncs(cluster, topology, ALL_SLOTS);
    },
    preview: (screen, plan) => balanceTable(screen, plan, loads),
    json: (outcome) => ({
      groups: groupBalances(outcome, loads),
      /** With `--by keys` or `--by memory`: a slot too heavy to balance. */
      heavySlot: rebalance?.heavySlot,
    }),
  });
}

function describeHeavySlot(
  { slot, load, group, fairLoad }: HeavySlot,
  unit: SlotLoads['unit'],
  percent: number,
): string {
  const amount = (value: number): string => (unit === 'keys' ? counted(Math.round(value), 'key') : formatBytes(value));
  return (
    `slot ${slot} is too heavy to balance within ${percent}%: it holds ${amount(load)}, ` +
    `and the share of group ${group} is ${amount(fairLoad)}; a slot cannot be split`
  );
}

function addWeights(text: string, earlier?: Weights): Weights {
  const weights = new Map(earlier);
  for (const pair of splitList(normalizeInput(text).replace(/ ?= ?/g, '='))) {
    const [id = '', weight, ...rest] = pair.split('=');
    if (weight === undefined || rest.length > 0)
      throw usage('bad-weight', `${describeValue(pair)} is not GID=WEIGHT, such as 3=2`);
    const group = parseGroupId(id);
    if (weights.has(group)) throw usage('bad-weight', `group ${group} is given two weights`);
    weights.set(group, parseWeight(weight));
  }
  return weights;
}

function parsePercent(text: string): number {
  const value = normalizeInput(text);
  const percent = Number(/^(\d+|\d*\.\d+) ?%?$/.exec(value)?.[1]);
  if (percent > 0 && percent <= 100) return percent;
  throw usage('bad-number', `--threshold must be a percentage above 0 and up to 100, not ${describeValue(value)}`);
}
