/** Results go to stdout; progress, warnings and questions to stderr. */
import { inspect } from 'node:util';
import { Chalk } from 'chalk';
import { CodisError, messageOf, refused, usage } from '../model/errors.js';
import type { MoveProgress, Reporter } from '../model/progress.js';
import { throwIfStopped, untilStopped } from '../model/stop.js';
import { withFlags, wrapSentences } from './layout.js';
import { printable, printableJson } from './printable.js';
import { jsonEvents, liveBar, plainLines } from './progress.js';
import type { ProgressView, TextEvent } from './progress.js';
import type { Screen } from './screen.js';

type Input = NodeJS.ReadableStream & { readonly isTTY?: boolean };
export type Output = NodeJS.WritableStream & {
  readonly isTTY?: boolean;
  readonly columns?: number;
  readonly rows?: number;
};

/** The program's only access to its process. The abort signal's reason is the name of the Unix signal. */
export interface Io {
  readonly argv: readonly string[];
  readonly env: Readonly<Record<string, string | undefined>>;
  readonly stdin: Input;
  readonly stdout: Output;
  readonly stderr: Output;
  readonly signal: AbortSignal;
}

export interface OutputOptions {
  readonly json?: boolean;
  readonly quiet?: boolean;
  readonly verbose?: boolean;
  readonly color?: boolean;
  readonly progress?: string;
}

/** What a command gives back. */
export interface Result {
  /** The fields of the JSON document, beside `ok`. */
  readonly json: Readonly<Record<string, unknown>>;
  /** Untrusted text in it must have gone through `printable` or a table. Empty prints nothing. */
  text(screen: Screen): string;
  /** The text is a file's content, which is never wrapped. */
  readonly verbatim?: true;
  /** `check` found a problem, or `plan` a difference. 1 is for a failure that still has something to show. */
  readonly exitCode?: 1 | 5;
}

/** The result of a command that prints as it runs. A signal is its normal end, and not an error. */
export const STREAMED: Result = { json: {}, text: () => '' };

const DEFAULT_WIDTH = 100;
/** A duplicate line is printed again after this long, since `serve` runs for months. */
const REPEAT_AFTER_MS = 300_000;

export class Terminal implements Reporter {
  /** Print each JSON document on one line, since there will be many. */
  jsonLines = false;
  commandFlags: Screen['commandFlags'];
  /** The start of a JSON document has been printed, by `streamItems`. */
  private isListOpen = false;
  private readonly progressView: ProgressView | undefined;
  /** When each line last came up, oldest first. */
  private readonly lastSeen = new Map<string, number>();

  constructor(
    readonly io: Io,
    readonly options: OutputOptions,
  ) {
    this.progressView = this.chooseProgressView();
  }

  screen(stream: Output = this.io.stdout): Screen {
    const { NO_COLOR, TERM } = this.io.env;
    const colour = stream.isTTY === true && this.options.color !== false && !NO_COLOR && TERM !== 'dumb';
    const { commandFlags } = this;
    return { style: new Chalk({ level: colour ? 1 : 0 }), width: stream.columns || DEFAULT_WIDTH, commandFlags };
  }

  note(message: string, repeat?: 'always'): void {
    if (this.options.quiet) return;
    if (repeat === 'always') this.print('note', message, printable(message));
    else this.printOnce('note', message, printable(message));
  }

  warn(message: string): void {
    this.printOnce('warning', message, `${this.screen(this.io.stderr).style.yellow('warning:')} ${printable(message)}`);
  }

  detail(message: string): void {
    if (this.options.verbose) this.print('detail', message, this.screen(this.io.stderr).style.dim(printable(message)));
  }

  progress(progress: MoveProgress): void {
    this.progressView?.update(progress);
  }

  /**
   * Prints a part of a result that is too long to hold: lines, or with `--json` the items of the document's first field.
   * They must be printable. Waits for a slow reader, and returns false once the reader has gone.
   */
  async streamItems(field: string, items: readonly string[], signal: AbortSignal): Promise<boolean> {
    const { stdout } = this.io;
    if (stdout.isTTY) this.progressView?.clear();
    const start = this.isListOpen ? ',' : `{\n  "${field}": [`;
    const text = this.options.json ? `${start}\n    ${items.join(',\n    ')}` : `${items.join('\n')}\n`;
    this.isListOpen = this.options.json === true;
    const written = new Promise<boolean>((resolve) => stdout.write(text, (error) => resolve(!error)));
    return untilStopped(written, signal);
  }

  showResult(result: Result): void {
    this.progressView?.clear();
    const text = this.options.json ? this.document({ ok: true, ...result.json }) : result.text(this.screen());
    const { stdout } = this.io;
    if (text !== '') stdout.write(`${this.options.json || result.verbatim ? text : this.fitted(text, stdout)}\n`);
  }

  showError(error: unknown): void {
    this.progressView?.clear();
    const known = error instanceof CodisError ? error : undefined;
    // A value that was refused may be a misplaced password.
    if (known?.kind === 'usage') this.commandFlags = undefined;
    const message = messageOf(error);
    const hint = known ? known.hint : 'run the command again with -v, and report what it prints';
    const { style } = this.screen(this.io.stderr);
    if (this.options.json) {
      const details = { code: known?.code ?? 'internal', message, hint: hint ?? null };
      this.io.stdout.write(`${this.document({ ok: false, error: details })}\n`);
    } else {
      const advice = hint === undefined ? '' : `\n${style.cyan('hint:')} ${printable(hint)}`;
      this.print('error', message, `${style.red('error:')} ${printable(message)}${advice}`);
    }
    const trace = error instanceof Error ? (error.stack ?? '') : inspect(error);
    for (const line of trace.split('\n').slice(1)) this.detail(line);
  }

  get canAsk(): boolean {
    return this.io.stdin.isTTY === true && this.io.stderr.isTTY === true;
  }

  /** Shows a plan and asks. It never waits on a stdin that is not a terminal. */
  async confirm(plan: (screen: Screen) => string): Promise<void> {
    const { stdin, stderr, signal } = this.io;
    this.show(plan);
    if (!this.canAsk) {
      throw usage('confirmation-needed', 'this needs a confirmation, and there is no terminal to ask on', {
        hint: 'add --yes, or see the plan with --dry-run',
      });
    }
    const { createInterface } = await import('node:readline');
    stderr.write('Go ahead? [y/N] ');
    // Not in terminal mode, so that Ctrl-C stays a signal.
    const lines = createInterface({ input: stdin, terminal: false, signal });
    const answer = await lines[Symbol.asyncIterator]().next();
    lines.close();
    throwIfStopped(signal);
    if (!/^\s*y(es)?\s*$/i.test(String(answer.value))) throw refused('declined', 'not confirmed; nothing has changed');
  }

  /** Shows a plan on stderr, before it is carried out. */
  show(view: (screen: Screen) => string): void {
    const text = view(this.screen(this.io.stderr));
    this.print('plan', text, text);
  }

  private document(fields: object): string {
    const whole = printableJson(fields, this.jsonLines ? undefined : 2);
    return this.isListOpen ? `\n  ],${whole.slice(1)}` : whole;
  }

  /** Drops duplicates, since a check runs again before its change and after a recovery. */
  private printOnce(event: TextEvent['event'], message: string, line: string): void {
    const now = performance.now();
    for (const [old, at] of this.lastSeen) {
      if (now - at < REPEAT_AFTER_MS) break;
      this.lastSeen.delete(old);
    }
    if (!this.lastSeen.delete(line)) this.print(event, message, line);
    this.lastSeen.set(line, now);
  }

  private print(event: TextEvent['event'], message: string, line: string): void {
    this.progressView?.clear();
    const { stderr } = this.io;
    stderr.write(
      `${this.options.progress === 'json' ? printableJson({ event, message } satisfies TextEvent) : this.fitted(line, stderr)}\n`,
    );
  }

  /** A terminal would break a long line inside a word. A log or a pipe gets each message on one line. */
  private fitted(text: string, stream: Output): string {
    const whole = withFlags(text, this.commandFlags);
    return stream.isTTY && stream.columns ? wrapSentences(whole, stream.columns) : whole;
  }

  private chooseProgressView(): ProgressView | undefined {
    const { stderr, env } = this.io;
    if (this.options.progress === 'json') return jsonEvents((event) => stderr.write(`${printableJson(event)}\n`));
    if (this.options.quiet || this.options.progress === 'none') return undefined;
    // A terminal can report no width, and ora would then erase lines for ever.
    const live =
      stderr.isTTY === true &&
      stderr.columns !== 0 &&
      env.TERM !== 'dumb' &&
      !env.CI &&
      this.options.progress !== 'plain';
    return live ? liveBar(stderr) : plainLines((line) => stderr.write(`${this.fitted(line, stderr)}\n`));
  }
}
