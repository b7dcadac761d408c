import { Option } from 'commander';
import { quorumLossOf } from '../health/findings/coordinator.js';
import { Observer } from '../health/observer.js';
import { summarize } from '../health/status.js';
import type { ErrorCode } from '../model/error-codes.js';
import { CodisError, usage } from '../model/errors.js';
import type { Frame } from '../terminal/live.js';
import { noQuorumView, statusView } from '../terminal/status.js';
import type { Result } from '../terminal/terminal.js';
import type { CliCommand } from './command.js';
import type { Session } from './session.js';
import { DEFAULT_INTERVAL_MS, observationTimeoutMs, parseInterval, watch } from './watch.js';

interface Options {
  readonly watch?: boolean;
  readonly interval?: number;
  readonly prometheus?: boolean;
}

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
    .addOption(
      new Option('--prometheus', 'print the metrics that serve has at /metrics').conflicts(['watch', 'interval']),
    )
    .example('status', 'status --watch --interval 5s', 'status --json', 'status --prometheus')
    .handle(run);
}

async function run(session: Session, options: Options): Promise<Result> {
  const observer = new Observer(await session.cluster(), observationTimeoutMs(session));
  const render = async (): Promise<Frame> => {
    try {
      const status = summarize(await observer.observe({ keys: 'none', coordinator: true }));
      return { json: { ...status }, text: (screen, height) => statusView(screen, status, height) };
    } catch (error) {
      return noQuorumFrame(session, error);
    }
  };
  try {
    if (options.prometheus) return await metrics(session, observer);
    return await (options.watch ? watch(session, render, options.interval ?? DEFAULT_INTERVAL_MS) : render());
  } finally {
    observer.close();
  }
}

/** Throws any other failure. */
function noQuorumFrame({ settings }: Session, failure: unknown): Frame {
  const loss = quorumLossOf(failure);
  const problem = loss?.findings[0];
  if (loss === undefined || problem === undefined) throw failure;
  const error = { code: 'coordinator-lost' satisfies ErrorCode, message: problem.message, hint: problem.hint };
  const status = { product: settings.product ?? 'the product', verdict: 'degraded' as const, ...loss };
  return {
    /**
     * Without a quorum of the coordinator, it has only `error`, `product`, `verdict`, `findings` and
     * `coordinator`.
     */
    json: { ok: false, error, ...status },
    text: (screen) => noQuorumView(screen, status),
    exitCode: 1,
  };
}

async function metrics({ terminal, options }: Session, observer: Observer): Promise<Result> {
  if (options.json) throw usage('usage', '--prometheus cannot be used with --json', { hint: 'give one of the two' });
  const [{ formatMetrics }, { pollCluster }] = await Promise.all([
    import('../serve/metrics.js'),
    import('../serve/status-cache.js'),
  ]);
  const resultOf = (text: string): Result => ({ json: {}, text: () => text.trimEnd(), verbatim: true });
  try {
    return resultOf(await formatMetrics({ poll: await pollCluster(observer) }));
  } catch (error) {
    // A collector that keeps the output in a file must get `codis_up 0`, and not nothing.
    if (error instanceof CodisError && error.kind !== 'usage')
      terminal.showResult(resultOf(await formatMetrics({ failure: error })));
    throw error;
  }
}
