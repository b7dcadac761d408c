import { Option } from 'commander';
import { Observer } from '../cluster/observe/observer.js';
import { usage } from '../model/errors.js';
import { parseDuration } from '../model/quantities.js';
import { summarize } from '../diagnose/status.js';
import type { Frame } from '../terminal/live.js';
import { statusView } from '../terminal/status/index.js';
import type { Result } from '../terminal/terminal.js';
import type { CliCommand } from './command.js';
import type { Session } from './session.js';
import { watch } from './watch.js';

interface Options {
  readonly watch?: boolean;
  readonly interval?: number;
}

/** Unless `--timeout` is given: an overview must not hang on the dead component that it is there to show. */
const SHORT_TIMEOUT_MS = 2000;
const DEFAULT_INTERVAL_MS = 1000;
const LEAST_INTERVAL_MS = 100;

export function define(command: CliCommand): void {
  command
    .description(
      'Show the slots, groups, proxies, sentinels, lock and moves on one screen. ' +
        'It exits 0 whenever it can read the metadata; for a pipeline, use check.',
    )
    .option('-w, --watch', 'redraw until interrupted; with --json, print one document a line')
    .addOption(
      new Option('--interval <duration>', 'the pause between redraws; implies --watch (default: 1s)')
        .argParser(parseInterval)
        .implies({ watch: true }),
    )
    .example('status', 'status --watch --interval 5s', 'status --json')
    .handle(run);
}

function parseInterval(text: string): number {
  const interval = parseDuration(text);
  if (interval < LEAST_INTERVAL_MS) throw usage('bad-duration', `--interval must be at least ${LEAST_INTERVAL_MS}ms`);
  return interval;
}

async function run(session: Session, options: Options): Promise<Result> {
  const timeoutMs = session.options.timeout === undefined ? SHORT_TIMEOUT_MS : session.settings.timeoutMs;
  const observer = new Observer(await session.cluster(), timeoutMs);
  const look = async (): Promise<Frame> => {
    const status = summarize(await observer.observe({ keys: 'none' }));
    return { json: { ...status }, text: (screen, height) => statusView(screen, status, height) };
  };
  try {
    return await (options.watch ? watch(session, look, options.interval ?? DEFAULT_INTERVAL_MS) : look());
  } finally {
    observer.close();
  }
}
