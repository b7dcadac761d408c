import { keyCopyPlanView, keyCopyView } from '../terminal/import-export.js';
import type { Result } from '../terminal/terminal.js';
import type { CliCommand } from './command.js';
import { limitHeapGrowth } from './heap.js';
import type { Session } from './session.js';
import { chosenPacing, withMatchOption, withRateOptions } from './shared-options.js';
import type { MatchOptions, PacingOptions } from './shared-options.js';
import { accessTo, withTarget } from './target-options.js';
import type { TargetOptions } from './target-options.js';

interface CopyOptions extends TargetOptions, MatchOptions, PacingOptions {
  readonly follow?: boolean;
  readonly replace?: boolean;
}

export function defineImportExport(key: CliCommand): void {
  withCopyOptions(withTarget(key.command('import'), "only this database of the source's"))
    .summary('Copy keys in from a Redis, a cluster or another product.')
    .description('Copy keys into Codis from a Redis server, a cluster or another product, and compare them.')
    .example('key import redis://10.0.1.1:6379', "key import 10.0.1.1:6379 --match 'cart:*' --follow")
    .handle((session, options: CopyOptions, url: string) => copy(session, 'import', options, url));
  withCopyOptions(withTarget(key.command('export')))
    .summary('Copy keys out to a Redis, a cluster or another product.')
    .description('Copy keys out to a Redis server, a cluster or another product, and compare them. Codis keeps them.')
    .example("key export redis://10.0.1.1:6379 --match 'cart:*' --follow")
    .handle((session, options: CopyOptions, url: string) => copy(session, 'export', options, url));
}

function withCopyOptions(command: CliCommand): CliCommand {
  return withRateOptions(withMatchOption(command))
    .option('--follow', 'go on copying writes until move stop, and end with a last comparison')
    .option('--replace', 'overwrite keys that have another value')
    .option('--allow-eviction', 'for caches: go on although the target is full and evicts');
}

async function copy(
  session: Session,
  direction: 'import' | 'export',
  options: CopyOptions,
  url: string,
): Promise<Result> {
  limitHeapGrowth();
  const { copyKeys } = await import('../import-export/copy-keys.js');
  const { match = [], database, strays, follow: follows = false, replace: replaces = false } = options;
  const dryRun = session.options.dryRun === true;
  const result = await copyKeys(await session.cluster(), {
    ...{ direction, match, database, strays, follows, replaces, dryRun, pacing: chosenPacing(options) },
    access: await accessTo(session, url, options),
    confirm: (plan) => session.confirm(({ style }) => keyCopyPlanView(style.yellow('will'), plan)),
  });
  return {
    json: { changed: !dryRun, dryRun, ...result },
    text: (screen) => (dryRun ? keyCopyPlanView(screen.style.yellow('would'), result) : keyCopyView(screen, result)),
  };
}
