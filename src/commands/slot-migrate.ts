import { Option } from 'commander';
import { planResyncs } from '../edit/proxy.js';
import { forgetUnqueuedMoves, readUnqueuedMoves } from '../edit/steer.js';
import { usage } from '../model/errors.js';
import { parseWholeNumber } from '../model/quantities.js';
import type { Pacing } from '../model/settings.js';
import { ALL_SLOTS, SLOT_COUNT } from '../model/slots.js';
import { parseGroupId } from '../model/topology.js';
import { planAbort, planMove, planResume } from '../plan/slot-requests.js';
import type { MoveRequest } from '../plan/slot-requests.js';
import type { Result } from '../terminal/terminal.js';
import type { CliCommand } from './command.js';
import type { Session } from './session.js';
import { chosenPacing, chosenSlots, withPacingOptions, withSlotOptions } from './shared-options.js';
import type { PacingOptions, SlotOptions } from './shared-options.js';

interface Options extends SlotOptions, PacingOptions {
  readonly count?: number;
  readonly source?: number;
  readonly target?: number;
  readonly resume?: boolean;
  readonly abort?: boolean;
  readonly force?: boolean;
}

const SLOT_CHOICES = ['from', 'to', 'slots'];
const REQUEST_OPTIONS = [...SLOT_CHOICES, 'count', 'source', 'target'];

export function define(command: CliCommand): void {
  withSlotOptions(command)
    .description(
      'Move slots with their keys while clients keep working, and verify the result. ' +
        'After any failure, run the same command again.',
    )
    .addOption(
      new Option('--count <n>', 'this many slots, in place of naming them')
        .argParser((text) => parseWholeNumber(text, '--count', 1, SLOT_COUNT))
        .conflicts(SLOT_CHOICES),
    )
    .option('--source <gid>', "only this group's slots; alone, all of them", parseGroupId)
    .option('--target <gid>', 'the group that gets the slots', parseGroupId)
    .addOption(new Option('--resume', 'finish the unfinished moves').conflicts([...REQUEST_OPTIONS, 'abort']))
    .addOption(
      new Option('--abort', 'cancel queued moves, and return started ones to their source').conflicts(REQUEST_OPTIONS),
    )
    .option('--force', 'with --abort: leave copies that cannot be deleted, and slots that cannot return');
  withPacingOptions(command)
    .example(
      'slot-migrate --from 0 --to 511 --source 1 --target 2',
      'slot-migrate --source 1 --count 200 --target 3 --batch 25 --pause 30s',
      'slot-migrate --resume',
    )
    .handle(run);
}

async function run(session: Session, options: Options): Promise<Result> {
  const { abort, resume, force = false } = options;
  if (force && !abort) throw usage('usage', '--force goes only with --abort');
  const pacing = chosenPacing(options);
  if (abort || resume) return finishMoves(session, { abort: abort === true, force, pacing });
  const request = moveRequest(options);
  const cluster = await session.cluster();
  return session.edit({
    pacing,
    unchanged: nothingToMove(request),
    plan(topology) {
      const changes = planMove(topology, request);
      return changes.length > 0 ? changes : planResyncs(cluster, topology, request.slots ?? ALL_SLOTS);
    },
  });
}

/** Resumes or aborts whatever is unfinished. */
export async function finishMoves(
  session: Session,
  { abort, force, pacing }: { readonly abort: boolean; readonly force: boolean; readonly pacing: Pacing },
): Promise<Result> {
  const cluster = await session.cluster();
  const result = await session.edit({
    pacing,
    unchanged: 'no move is unfinished',
    async plan(topology) {
      const changes = abort
        ? planAbort(topology, force)
        : planResume(topology, await readUnqueuedMoves(cluster, topology));
      return changes.length > 0 ? changes : planResyncs(cluster, topology, ALL_SLOTS);
    },
  });
  if (abort && !session.options.dryRun) await forgetUnqueuedMoves(cluster);
  return result;
}

function moveRequest(options: Options): MoveRequest {
  const { count, source, target } = options;
  const slots = chosenSlots(options);
  const hint = 'codis-admin slot-migrate --help';
  if (target === undefined) throw usage('usage', '--target is needed, unless with --resume or --abort', { hint });
  if (slots === undefined && count === undefined && source === undefined) {
    throw usage('usage', 'say which slots to move: --from and --to, --slots, --count or --source', { hint });
  }
  if (source === target) throw usage('usage', `--source and --target are both group ${target}`, { hint });
  return { slots, count, source, target };
}

function nothingToMove({ slots, source, target }: MoveRequest): string {
  if (source === undefined) return `group ${target} owns these slots`;
  return `group ${source} owns ${slots === undefined ? 'no slots' : 'none of these slots'}`;
}
