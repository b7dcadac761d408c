import { Option } from 'commander';
import { parseWholeNumber } from '../model/quantities.js';
import { formatSlots } from '../model/slots.js';
import type { StrayReport } from '../model/strays.js';
import { parseGroupId } from '../model/topology.js';
import { strayPlanView, straysView, strayWorkView } from '../terminal/strays.js';
import type { Result } from '../terminal/terminal.js';
import type { CliCommand } from './command.js';
import type { Session } from './session.js';
import { chosenSlots, withSlotOptions } from './slot-options.js';
import type { SlotOptions } from './slot-options.js';

interface Options extends SlotOptions {
  readonly group?: number;
  readonly return?: boolean;
  readonly drop?: boolean;
  readonly limit: number;
  readonly rate?: number;
  readonly allowEviction?: boolean;
}

const MOST_NAMED = 1000;

export function defineStrays(command: CliCommand): void {
  withSlotOptions(command)
    .summary('Find, return or drop keys that no client can see.')
    .description(
      'List the keys that a group holds of slots that it does not serve, in every database: absent from the owner, ' +
        'equal, or conflicting. Exits 5 while there are any.',
    )
    .option('--group <gid>', 'only the strays that this group holds', parseGroupId)
    .option('--return', 'move the absent ones to their owner, never overwriting, and delete the equal ones')
    .addOption(new Option('--drop', 'delete them for good').conflicts('return'))
    .option('--limit <n>', 'keys to name of each state', (text) => parseWholeNumber(text, '--limit', 0, MOST_NAMED), 20)
    .option('--rate <keys>', 'most keys a second to return or drop', (text) => parseWholeNumber(text, '--rate', 1))
    .option('--allow-eviction', 'for caches: return keys although the owner is full and evicts')
    .example('key strays', 'key strays --return', 'key strays --group 2 --slots 0-63 --drop')
    .handle(run);
}

async function run(session: Session, options: Options): Promise<Result> {
  const { group, limit, rate, allowEviction } = options;
  const request = { group, limit, slots: chosenSlots(options) };
  const action = options.drop ? 'drop' : options.return ? 'return' : undefined;
  const scope = [request.slots && `--slots ${formatSlots(request.slots)}`, group && `--group ${group}`];
  const command = ['codis-admin key strays', ...scope.filter((part) => part)].join(' ');
  const cluster = await session.cluster();

  if (action === undefined) {
    const { listStrays } = await import('../repair/strays/list.js');
    const report = await listStrays(cluster, request);
    return { ...exitOf(report), json: { ...report }, text: (screen) => straysView(screen, report, command) };
  }

  const { clearStrays, previewClearing } = await import('../repair/strays/clear.js');
  const clearing = { ...request, action, pacing: { rate, allowEviction } } as const;
  if (session.options.dryRun) {
    const report = await previewClearing(cluster, clearing);
    return {
      json: { changed: false, dryRun: true, ...report },
      text: (screen) => strayPlanView(screen, report, action, 'would'),
    };
  }
  // A return overwrites nothing, so a script need not confirm it.
  const asks = !session.options.yes && (action === 'drop' || session.terminal.canAsk);
  const confirm = (found: StrayReport): Promise<void> =>
    session.confirm((screen) => strayPlanView(screen, found, action, 'will'));
  const result = await clearStrays(cluster, { ...clearing, ...(asks && { confirm }) });
  return {
    ...exitOf(result),
    json: { changed: result.returned + result.deleted > 0, dryRun: false, ...result },
    text: (screen) => strayWorkView(screen, result, command),
  };
}

function exitOf({ total, unanswered }: StrayReport): Pick<Result, 'exitCode'> {
  return total > 0 || unanswered.length > 0 ? { exitCode: 5 } : {};
}
