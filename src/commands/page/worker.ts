/** The process that runs one command for the page, through the same parser and handler as the command line. */
import { Readable, Writable } from 'node:stream';
import type { Outcome } from '../../edit/edit.js';
import { callerOf, withoutPasswords } from '../../model/audit.js';
import { describeChange } from '../../model/change.js';
import { CodisError, messageOf, usage } from '../../model/errors.js';
import type { CommandMessage, DryRun } from '../../model/page-actions.js';
import type { CommandEnd } from '../../serve/actions.js';
import type { CheckReport } from '../../terminal/check.js';
import { totalsLine } from '../../terminal/plan.js';
import { Terminal } from '../../terminal/terminal.js';
import type { Io, Result } from '../../terminal/terminal.js';
import { parseLine } from '../parse.js';
import { Session } from '../session.js';
import type { GlobalOptions } from '../settings.js';
import { Review } from './review.js';
import type { FromWorker, ToWorker } from './runner.js';

type Request = Exclude<ToWorker, 'stop'>;

/** If `serve` has been killed, the command goes on, and the history has its end. */
function send(message: FromWorker, then = (): void => undefined): void {
  process.send?.(message, then);
}

class PageTerminal extends Terminal {
  private readonly sent = new Set<string>();

  constructor(
    io: Io,
    private readonly hide: (text: string) => string,
  ) {
    super(io, { progress: 'none' });
  }

  override note(message: string): void {
    this.sendOnce('note', message);
  }

  override warn(message: string): void {
    this.sendOnce('warning', message);
  }

  private sendOnce(severity: CommandMessage['severity'], text: string): void {
    if (!this.sent.has(text)) send({ event: 'message', message: { severity, text: this.hide(text) } });
    this.sent.add(text);
  }
}

async function run({ argv, user, approval, settings }: Request, signal: AbortSignal): Promise<CommandEnd> {
  const hide = (text: string): string => withoutPasswords(text, settings);
  const nowhere = new Writable({ write: (_chunk, _encoding, done) => done() });
  const io: Io = { argv, env: {}, stdin: Readable.from([]), stdout: nowhere, stderr: nowhere, signal };
  const terminal = new PageTerminal(io, hide);
  const review = new Review(approval, () => send({ event: 'begun' }));
  try {
    const invocation = await parseLine(io);
    if (invocation === undefined) throw usage('usage', 'a command is needed');
    const options = { ...invocation.command.optsWithGlobals<GlobalOptions>(), dryRun: approval === undefined };
    const own = { ...settings, reason: options.reason };
    const caller = { ...callerOf(own, argv), user };
    const session = new Session(terminal, options, own, { caller, review: (proposal) => review.take(proposal) });
    const result = await Promise.resolve()
      .then(() => invocation.run(session))
      .finally(() => session.close());
    const summary = hide(summaryOf(result, review.shown.dryRun, terminal));
    return { ok: true, changed: result.json.changed === true, summary, ...review.shown };
  } catch (error) {
    const { code = 'internal', kind, hint } = error instanceof CodisError ? error : {};
    const message = hide(messageOf(error));
    return { ok: false, stopped: kind === 'interrupted', error: { code, message, hint: hint && hide(hint) } };
  }
}

/** The page lists the changes itself, and shows the findings and the move that a command also prints. */
function summaryOf(result: Result, { changes }: DryRun, terminal: Terminal): string {
  const { moved, skipped } = result.json as Pick<Outcome, 'moved'> & Pick<CheckReport, 'skipped'>;
  for (const { change, reason } of skipped ?? [])
    terminal.warn(`cannot ${describeChange(change).join('; ')}: ${reason}`);
  if (changes.length > 0) return moved ? totalsLine(terminal.screen(), moved) : '';
  if (skipped !== undefined) return 'Nothing to do: no such finding has a safe fix just now.';
  return result.text(terminal.screen()).split('\n')[0] ?? '';
}

const stop = new AbortController();
// A service manager signals this process as well as serve, so a second signal is no reason to hurry.
for (const name of ['SIGINT', 'SIGTERM']) process.on(name, () => stop.abort(name));
process.on('message', (message: ToWorker) => {
  if (message === 'stop') stop.abort('SIGTERM');
  else void run(message, stop.signal).then((end) => send({ event: 'end', end }, () => process.exit()));
});
