/** The command tree as a list, for completion and the man page. */
import type { Option } from 'commander';
import { CliCommand } from './command.js';

export interface CommandEntry {
  /** Such as `codis-admin group add`. */
  readonly path: string;
  readonly command: CliCommand;
  readonly children: readonly CliCommand[];
  /** Its own, without `--help`. */
  readonly options: readonly Option[];
}

/** Each command before its children. Whatever the help hides is left out. */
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
