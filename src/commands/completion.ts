import { Argument } from 'commander';
import type { Option } from 'commander';
import { COMPLETION_SCRIPTS } from '../terminal/completion.js';
import type { Completable, CompletableOption, Values } from '../terminal/completion.js';
import type { Result } from '../terminal/terminal.js';
import { listCommands } from './command.js';
import type { CliCommand, CommandEntry } from './command.js';

type Shell = keyof typeof COMPLETION_SCRIPTS;

const HELP: CompletableOption = { flags: ['--help'], summary: 'show the help' };

export function define(command: CliCommand, buildTree: () => Promise<CliCommand>): void {
  command
    .description('Print a script that makes a shell complete commands and options.')
    .addArgument(new Argument('<shell>', 'the shell').choices(Object.keys(COMPLETION_SCRIPTS)))
    .example(
      'completion bash > ~/.local/share/bash-completion/completions/codis-admin',
      'completion zsh > "${fpath[1]}/_codis-admin"',
      'completion fish > ~/.config/fish/completions/codis-admin.fish',
    )
    .handle(async (_session, _options, shell: Shell) => scriptFor(shell, await buildTree()));
}

function scriptFor(shell: Shell, program: CliCommand): Result {
  const script = COMPLETION_SCRIPTS[shell](listCommands(program).map(toCompletable));
  return { json: { shell, script }, text: () => script, verbatim: true };
}

function toCompletable({ path, command, children, options }: CommandEntry): Completable {
  const [argument] = command.registeredArguments
    .map((each) => valuesOf(each.name(), each.argChoices))
    .filter((values) => values.length > 0);
  return {
    path,
    children: children.map((child) => ({ name: child.name(), summary: child.summary() || child.description() })),
    options: [...options.map(toCompletableOption), ...(command.parent === null ? [HELP] : [])],
    argument,
  };
}

function toCompletableOption({ long, short, flags, description, required, argChoices }: Option): CompletableOption {
  return {
    flags: [long, short].filter((flag) => flag !== undefined),
    summary: description,
    values: required ? valuesOf(/<(.*)>/.exec(flags)?.[1] ?? '', argChoices) : undefined,
  };
}

function valuesOf(placeholder: string, choices: readonly string[] = []): Values {
  return /\b(file|dir)\b/.test(placeholder) ? 'files' : choices;
}
