import { Option } from 'commander';
import { readSlotUsage } from '../inspect/slot-usage.js';
import { parseWholeNumber } from '../model/quantities.js';
import { SLOT_COUNT } from '../model/slots.js';
import { parseGroupId } from '../model/topology.js';
import { slotsView } from '../terminal/slots.js';
import type { Result } from '../terminal/terminal.js';
import type { CliCommand } from './command.js';
import type { Session } from './session.js';
import { chosenSlots, withSlotOptions } from './shared-options.js';
import type { SlotOptions } from './shared-options.js';

interface Options extends SlotOptions {
  readonly group?: number;
  readonly top?: number;
  readonly by?: 'keys' | 'memory';
  readonly ranges?: boolean;
  readonly keys: boolean;
}

export function define(command: CliCommand): void {
  withSlotOptions(command)
    .description(
      'Show the owner, state and keys of slots: by range, or one by one when slots are named. ' +
        'Counting keys scans a stock Redis or Valkey master in full.',
    )
    .option('--group <gid>', "only this group's slots", parseGroupId)
    .option('--top <n>', 'only the heaviest slots', (text) => parseWholeNumber(text, '--top', 1, SLOT_COUNT))
    .addOption(new Option('--by <measure>', 'what makes a slot heavy (default: keys)').choices(['keys', 'memory']))
    .addOption(new Option('--ranges', 'show named slots by range too').conflicts('top'))
    .addOption(new Option('--no-keys', 'count nothing, and so ask no server').conflicts(['top', 'by']))
    .example('slots', 'slots --from 0 --to 15', 'slots --top 10 --by memory')
    .handle(run);
}

async function run(session: Session, options: Options): Promise<Result> {
  const { group, top } = options;
  const named = chosenSlots(options);
  const measure = options.keys ? (options.by ?? 'keys') : 'nothing';
  const { slots: all, unanswered } = await readSlotUsage(await session.cluster(), { group, slots: named, measure });
  const by = measure === 'memory' ? 'bytes' : 'keys';
  const shown = top === undefined ? all : all.toSorted((a, b) => (b[by] ?? -1) - (a[by] ?? -1)).slice(0, top);
  const asRanges = options.ranges ?? (named === undefined && top === undefined);
  return { json: { slots: shown, unanswered }, text: (screen) => slotsView(screen, { shown, all, asRanges, by }) };
}
