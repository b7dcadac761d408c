import { createRequire } from 'node:module';
import type * as Commander from 'commander';
import type { Option } from 'commander';
import type { Result } from '../terminal/terminal.js';
import type { Session } from './session.js';

// Importing a CommonJS package has Node parse it twice, which shows in the time of `--help`.
const { Command, CommanderError } = createRequire(import.meta.url)('commander') as typeof Commander;
export { CommanderError };

export type Handler<Options, Args extends unknown[]> = (
  session: Session,
  options: Options,
  ...args: Args
) => Result | Promise<Result>;

/** The command that the line named, with its arguments, ready to run. */
export interface Invocation {
  readonly command: CliCommand;
  readonly run: (session: Session) => Result | Promise<Result>;
}

/** A node of the command tree, which is also the source of the man page and of completion. */
export class CliCommand extends Command {
  readonly examples: string[] = [];
  /** Set on the root by parsing. */
  invocation: Invocation | undefined;

  override createCommand(name?: string): CliCommand {
    return new CliCommand(name);
  }

  /** Strips `=value` from an unknown option, since commander would otherwise find no similar option to suggest. */
  override parseOptions(args: string[]): Commander.ParseOptionsResult {
    const { operands, unknown } = super.parseOptions(args);
    if (this.commands.length > 0) return { operands, unknown };
    return { operands, unknown: unknown.map((word) => word.replace(/^(--[^=]+)=.*/s, '$1')) };
  }

  /** Lines to paste, each after `codis-admin`. */
  example(...lines: string[]): this {
    if (this.examples.length === 0) {
      this.addHelpText('after', () => `\nExamples:\n${this.examples.map((line) => `  ${line}`).join('\n')}`);
    }
    this.examples.push(...lines.map((line) => `codis-admin ${line}`));
    return this;
  }

  /** Parsing only records the handler, so that one place runs it, prints its result and maps its errors. */
  handle<Options, Args extends unknown[]>(handler: Handler<Options, Args>): this {
    return this.action(() => {
      const run: Invocation['run'] = (session) =>
        handler(session, this.opts() as Options, ...(this.processedArgs as Args));
      this.root.invocation = { command: this, run };
    });
  }

  private get root(): CliCommand {
    return this.parent instanceof CliCommand ? this.parent.root : this;
  }
}

export interface CommandEntry {
  /** Such as `codis-admin group add`. */
  readonly path: string;
  readonly command: CliCommand;
  readonly children: readonly CliCommand[];
  /** The command's own options, without `--help`. */
  readonly options: readonly Option[];
}

/** The command tree as a list, for completion and the man page: parents first, and without hidden commands. */
export function listCommands(command: CliCommand, path = command.name()): CommandEntry[] {
  const visible = command.createHelp().visibleCommands(command);
  const children = command.commands.filter(
    (child): child is CliCommand => child instanceof CliCommand && visible.includes(child),
  );
  return [
    { path, command, children, options: command.options.filter((option) => !option.hidden) },
    ...children.flatMap((child) => listCommands(child, `${path} ${child.name()}`)),
  ];
}
