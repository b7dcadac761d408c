import { Option } from 'commander';
import type { MoveUnderWay, Order } from '../edit/steer.js';
import { hasCode, usage } from '../model/errors.js';
import { parseDuration, parseWholeNumber } from '../model/quantities.js';
import { isJob } from '../model/run.js';
import { SLOT_COUNT } from '../model/slots.js';
import { normalizeInput } from '../model/user-input.js';
import { joinLines } from '../terminal/layout.js';
import type { Frame } from '../terminal/live.js';
import { moveView, otherRunLines } from '../terminal/progress.js';
import type { Result } from '../terminal/terminal.js';
import type { CliCommand } from './command.js';
import type { Session } from './session.js';

type Limit = number | 'none';

interface RunOptions {
  readonly run?: string;
}

interface PaceOptions extends RunOptions {
  readonly rate?: Limit;
  readonly batch?: Limit;
  readonly pause?: Limit;
  readonly maxLatency?: Limit;
}

interface ResumeOptions extends RunOptions {
  readonly acceptLoss?: boolean;
}

const WATCH_INTERVAL_MS = 1000;
const ENDED_JOB_ADVICE = 'Work that moves no slots cannot be resumed once it has ended: run its command again.';

export function define(move: CliCommand): void {
  move
    .description(
      'See and steer a move, or any other work on many keys, from any host. Each order returns once it is obeyed.',
    )
    .example('move status');
  move
    .command('status')
    .description('Show the state, progress and pace of the move, and who runs it.')
    .option('-w, --watch', 'redraw until interrupted; with --json, print one document a line')
    .example('move status', 'move status --watch')
    .handle(status);
  move
    .command('pause')
    .description('Make the running command wait, with no slot locked, until move resume.')
    .example('move pause --reason "latency alert"')
    .handle((session, options: RunOptions) => steer(session, { action: 'pause' }, options));
  move
    .command('resume')
    .description('Let a paused move go on. If its command has ended, finish the move here, at its pace.')
    .option('--accept-loss', 'go on after a loss of keys that a run has reported')
    .addOption(new Option('--progress <format>', 'how to show progress').choices(['auto', 'plain', 'json', 'none']))
    .example('move resume')
    .handle((session, options: ResumeOptions) => steer(session, { action: 'resume' }, options));
  move
    .command('pace')
    .description('Change the pace, for this run and for any that resumes it. The value none lifts a limit.')
    .option(
      '--rate <keys>',
      'most keys a second',
      orNone((text) => parseWholeNumber(text, '--rate', 1)),
    )
    .option(
      '--batch <n>',
      'most slots in a wave',
      orNone((text) => parseWholeNumber(text, '--batch', 1, SLOT_COUNT)),
    )
    .option('--pause <duration>', 'wait between waves', orNone(parseDuration))
    .option('--max-latency <duration>', 'slow down while the servers answer more slowly', orNone(parseDuration))
    .example('move pace --rate 2000', 'move pace --rate none --max-latency 20ms')
    .handle(pace);
  move
    .command('stop')
    .description('End the running command at a safe point. The move stays stopped until someone resumes it.')
    .example('move stop --reason "sale starts"')
    .handle((session, options: RunOptions) => steer(session, { action: 'stop' }, options));
  for (const command of move.commands) command.option('--run <id>', 'which run, if several are under way');
}

function orNone(parse: (text: string) => number): (text: string) => Limit {
  return (text) => (normalizeInput(text).toLowerCase() === 'none' ? 'none' : parse(text));
}

async function status(session: Session, options: RunOptions & { readonly watch?: boolean }): Promise<Result> {
  const { readMove } = await import('../edit/steer.js');
  const cluster = await session.cluster();
  const render = async (): Promise<Frame> => {
    const { status, others } = await readMove(cluster, { id: options.run });
    return {
      json: { ...status, others: others.map(({ id, kind, state, command }) => ({ id, kind, state, command })) },
      text: (screen) => joinLines(moveView(screen, status), ...otherRunLines(others)),
    };
  };
  if (!options.watch) return render();
  return (await import('./watch.js')).watch(session, render, WATCH_INTERVAL_MS);
}

function pace(session: Session, { rate, batch, pause, maxLatency, run }: PaceOptions): Promise<Result> {
  const limits = Object.entries({ rate, batch, pauseMs: pause, maxLatencyMs: maxLatency });
  if (limits.every(([, limit]) => limit === undefined)) {
    const message = 'say what to change: --rate, --batch, --pause or --max-latency';
    throw usage('usage', message, { hint: 'to see the pace: codis-admin move status' });
  }
  const change = Object.fromEntries(limits.map(([name, limit]) => [name, limit === 'none' ? null : limit]));
  return steer(session, { action: 'pace', pace: change }, { run });
}

/** If the run ends before it answers, the request is tried again on what the run left unfinished. */
function steer(session: Session, order: Order, options: ResumeOptions): Promise<Result> {
  return steerOnce(session, order, options).catch((error: unknown) => {
    if (!hasCode(error, 'run-gone')) throw error;
    return steerOnce(session, order, options);
  });
}

async function steerOnce(session: Session, order: Order, options: ResumeOptions): Promise<Result> {
  const { confirmRunning, findMove, giveOrder, planOrder, readMove } = await import('../edit/steer.js');
  const cluster = await session.cluster();
  const dryRun = session.options.dryRun === true;
  const move = await findMove(cluster, { id: options.run, isToResume: order.action === 'resume' });
  const hasEnded = move.status.state === 'stopped' || move.status.state === 'interrupted';
  const finishesHere = order.action === 'resume' && hasEnded;
  const line = finishesHere ? undefined : planOrder(move, order);
  session.page?.review({ order, status: move.status, lines: line === undefined ? [] : [line] });
  if (finishesHere) return finish(session, move, options);
  const changed = line !== undefined && !dryRun;
  if (changed) await giveOrder(cluster, move, order, line);
  else if (order.action === 'resume' && move.run !== undefined && !dryRun) await confirmRunning(cluster, move.run);
  const { status, others } = changed
    ? await readMove(cluster, { id: isJob(move.status) ? move.run?.id : options.run })
    : move;
  const { action, ...details } = order;
  return {
    /** `move resume` may do the work itself, and then prints what `slot-migrate --resume` or `cutover run` does. */
    json: {
      changed,
      dryRun,
      /** `pace` has the limits that change, and null lifts one. */
      changes: line ? [{ kind: `${action}-move` as const, ...details }] : [],
      ...status,
    },
    text(screen) {
      if (status.state === 'none' && line === undefined) {
        const nothing = `Nothing to do: ${options.run === undefined ? 'no move is' : 'that run is not'} under way.`;
        return joinLines(nothing, action === 'resume' ? ENDED_JOB_ADVICE : undefined, ...otherRunLines(others));
      }
      const label = dryRun ? screen.style.yellow('would') : screen.style.green('done:');
      return joinLines(
        line === undefined
          ? `Nothing to do: ${action === 'pace' ? 'that is its pace' : `it is ${status.state}`}.`
          : `${label} ${line}`,
        status.state === 'none' && isJob(move.status) ? ENDED_JOB_ADVICE : moveView(screen, status),
        ...otherRunLines(others),
      );
    },
  };
}

async function finish(session: Session, { run, status }: MoveUnderWay, options: ResumeOptions): Promise<Result> {
  if (run?.kind === 'cutover') return (await import('./cutover.js')).resumeCutover(session, run);
  const { finishMoves } = await import('./slot-migrate.js');
  const { releaseDashboard } = await import('../edit/steer.js');
  if (run !== undefined && !session.options.dryRun) await releaseDashboard(await session.cluster(), run);
  return finishMoves(session, {
    abort: status.detail.abort === true,
    force: false,
    pacing: { ...status.pace, acceptLoss: options.acceptLoss },
  });
}
