/** Shows one result after another: in place on a terminal, appended to a log, or as one JSON document a line. */
import { messageOf } from '../model/errors.js';
import { truncate, widthOf } from './layout.js';
import { printable } from './printable.js';
import type { Screen } from './screen.js';
import type { Result, Terminal } from './terminal.js';

export interface Frame extends Result {
  /** The text should take at most `height` lines; the rest is cut. */
  text(screen: Screen, height?: number): string;
}

const CSI = '\x1b[';
const ENTER = `${CSI}?1049h${CSI}?25l`;
const LEAVE = `${CSI}?25h${CSI}?1049l`;
const DEFAULT_ROWS = 24;

export class LiveView {
  private readonly inPlace: boolean;
  private readonly readerGone = new AbortController();
  private last: { readonly frame: Frame; readonly at: Date } | undefined;
  private failure: string | undefined;

  constructor(private readonly terminal: Terminal) {
    const { stdout, env } = terminal.io;
    this.inPlace = stdout.isTTY === true && env.TERM !== 'dumb' && terminal.options.json !== true;
    terminal.jsonLines = true;
    stdout.on('error', this.onReaderGone).on('close', this.onReaderGone).on('resize', this.draw);
  }

  /** Aborted once nobody reads any more, as after `| head`. */
  get closed(): AbortSignal {
    return this.readerGone.signal;
  }

  show(frame: Frame): void {
    const { terminal } = this;
    if (this.inPlace && this.last === undefined) terminal.io.stdout.write(ENTER);
    [this.last, this.failure] = [{ frame, at: new Date() }, undefined];
    if (this.inPlace) return this.draw();
    terminal.showResult({ ...frame, text: (screen) => `${new Date().toISOString()}\n${frame.text(screen)}\n` });
  }

  /** The last frame stays in view, marked as old. */
  showFailure(error: unknown): void {
    if (!this.inPlace) return this.terminal.showError(error);
    this.failure = messageOf(error);
    this.draw();
  }

  end(): void {
    const { stdout } = this.terminal.io;
    stdout.off('error', this.onReaderGone).off('close', this.onReaderGone).off('resize', this.draw);
    if (this.inPlace && this.last !== undefined) stdout.write(LEAVE);
  }

  private readonly onReaderGone = (): void => this.readerGone.abort();

  /** One write that covers the old frame, with no clearing first, so nothing flickers. */
  private readonly draw = (): void => {
    if (!this.inPlace || this.last === undefined) return;
    const { stdout } = this.terminal.io;
    const screen = this.terminal.screen();
    const height = Math.max(1, (stdout.rows || DEFAULT_ROWS) - 1);
    const body = this.last.frame.text(screen, height).split('\n').slice(0, height);
    const rows = [...body, ...new Array<string>(height - body.length).fill(''), this.footer(screen, this.last.at)];
    // Erasing after a full line would take its last character.
    const covered = rows.map(
      (row, index) => `${CSI}${index + 1}H${row}${widthOf(row) < screen.width ? `${CSI}K` : ''}`,
    );
    // With wrapping off, a line that is too long cannot scroll the window.
    stdout.write(`${CSI}?7l${covered.join('')}${CSI}?7h`);
  };

  private footer({ style, width }: Screen, at: Date): string {
    const time = at.toTimeString().slice(0, 8);
    if (this.failure === undefined) return style.dim(truncate(`As of ${time}. Ctrl-C ends.`, width));
    return style.red(truncate(`NOT UPDATED since ${time}: ${printable(this.failure)}`, width));
  }
}
