/** The options that several commands share: which slots or keys, and how fast they go. */
import { Option } from 'commander';
import { usage } from '../model/errors.js';
import { parseDuration, parseWholeNumber } from '../model/quantities.js';
import type { Pacing } from '../model/settings.js';
import { parseSlot, parseSlots, SLOT_COUNT, slotRange, sortedSlots } from '../model/slots.js';
import type { CliCommand } from './command.js';

export interface SlotOptions {
  readonly from?: number;
  readonly to?: number;
  readonly slots?: number[];
}

export interface PacingOptions extends Omit<Pacing, 'pauseMs' | 'maxLatencyMs'> {
  readonly pause?: number;
  readonly maxLatency?: number;
}

export function withSlotOptions(command: CliCommand): CliCommand {
  return command
    .option('--from <slot>', 'first slot of a range', parseSlot)
    .option('--to <slot>', 'last slot of the range, included', parseSlot)
    .addOption(
      new Option('--slots <list>', 'slots and ranges, such as 0-99,200')
        .argParser((text, earlier?: number[]) => sortedSlots([...(earlier ?? []), ...parseSlots(text)]))
        .conflicts(['from', 'to']),
    );
}

/** Undefined when no slots were named. */
export function chosenSlots({ from, to, slots }: SlotOptions): number[] | undefined {
  if (from !== undefined && to !== undefined) return slotRange(from, to);
  if (from === undefined && to === undefined) return slots;
  throw usage('usage', '--from and --to go together', { hint: 'for one slot, write --slots N' });
}

export function withPacingOptions(command: CliCommand): CliCommand {
  return withRateOptions(command)
    .option('--batch <n>', 'most slots in a wave', (text) => parseWholeNumber(text, '--batch', 1, SLOT_COUNT))
    .option('--pause <duration>', 'wait between waves', parseDuration)
    .option('--allow-eviction', 'for caches: go on although the target is full and evicts')
    .option('--allow-cross-slot', 'move a part of a group although clients write several slots in one command')
    .option('--accept-loss', 'go on after a loss of keys that a run has reported')
    .option('--parallel <n>', 'most disjoint pairs of groups at once (default: 4)', (text) =>
      parseWholeNumber(text, '--parallel', 1),
    )
    .addOption(
      new Option('--method <method>', 'copy the keys, or have codis-servers send them (default: auto)').choices([
        'auto',
        'copy',
        'semi-async',
        'sync',
      ]),
    );
}

export function chosenPacing(options: PacingOptions): Pacing {
  const { batch, pause, rate, parallel, method, maxLatency, allowEviction, allowCrossSlot, acceptLoss } = options;
  return {
    batch,
    pauseMs: pause,
    rate,
    parallel,
    method,
    maxLatencyMs: maxLatency,
    allowEviction,
    allowCrossSlot,
    acceptLoss,
  };
}

export interface MatchOptions {
  readonly match?: string[];
}

export function withMatchOption(command: CliCommand, description = 'only keys whose name matches'): CliCommand {
  return command.option('--match <glob>', `${description}, as in SCAN; can be repeated`, (text, earlier?: string[]) => {
    // An unset shell variable must not pass for a pattern.
    if (text === '') throw usage('usage', '--match is empty', { hint: "write a pattern, such as --match 'session:*'" });
    return [...(earlier ?? []), text];
  });
}

/** For work that walks many keys and has no waves. */
export function withRateOptions(command: CliCommand): CliCommand {
  return command
    .option('--rate <keys>', 'most keys a second', (text) => parseWholeNumber(text, '--rate', 1))
    .option('--max-latency <duration>', 'slow down while the servers answer more slowly than this', parseDuration)
    .addOption(new Option('--progress <format>', 'how to show progress').choices(['auto', 'plain', 'json', 'none']));
}
