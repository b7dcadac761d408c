import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { text } from 'node:stream/consumers';
import { describe, expect, test } from 'vitest';
import { listCommands } from '../../src/commands/command.js';
import { buildProgram } from '../../src/commands/program.js';
import { CLI_PATH, cleanEnv, runInProcess, succeeded } from '../support/index.js';

const commands = listCommands(await buildProgram());

/** The arguments that a shell would pass, up to a redirection or a pipe. */
function argumentsOf(example: string): string[] {
  const line = example.replace(/ (>|<|\|) .*/, '');
  return execFileSync('sh', ['-c', `printf '%s\\n' ${line}`], { encoding: 'utf8' })
    .split('\n')
    .slice(1, -1);
}

describe.each(commands.map((entry) => [entry.path, entry] as const))('%s', (path, { command }) => {
  test('has help with an example, and the way to the shared options', async () => {
    const { stdout } = succeeded(await runInProcess([...path.split(' ').slice(1), '--help']));
    expect(command.description()).not.toBe('');
    expect(stdout).toMatch(/^Examples:\n {2}codis-admin /m);
    expect(stdout).toContain(command.parent ? 'see codis-admin --help' : 'man codis-admin');
    expect(stdout.includes('--zookeeper-auth <')).toBe(command.parent === null);
  });

  test.each(command.examples)('parses: %s', async (example) => {
    const program = await buildProgram();
    for (const each of listCommands(program))
      each.command.exitOverride().configureOutput({ writeOut() {}, writeErr() {} });
    const parsing = program.parseAsync(argumentsOf(example), { from: 'user' });
    if (example.endsWith('--help')) return expect(parsing).rejects.toMatchObject({ exitCode: 0 });
    await parsing;
    const reached = listCommands(program).find((each) => each.command === program.invocation?.command);
    expect(`${reached?.path} `.startsWith(`${path} `)).toBe(true);
  });
});

test.each([
  [['slot-migrat'], 'slot-migrate'],
  [['--product', 'orders', 'gruop', 'list'], 'group'],
  [['key', 'locat', 'a'], 'locate'],
  [['slots', '--rnages'], '--ranges'],
  [['key', 'hot', '--prodcut=orders'], '--product'],
])('%j gets the suggestion %s', async (args, suggestion) => {
  expect(await runInProcess(args)).toMatchObject({
    code: 2,
    stdout: '',
    stderr: expect.stringContaining(`Did you mean ${suggestion}?`),
  });
});

test.each([[['--help']], [['completion', 'zsh']], [['key', 'locate', '--json', 'a']]])(
  'a closed pipe is no error for %j',
  async (args) => {
    const child = spawn(process.execPath, [CLI_PATH, ...args], { env: cleanEnv({}) });
    child.stdout.destroy();
    const [stderr, [code]] = await Promise.all([text(child.stderr), once(child, 'exit')]);
    expect({ code, stderr }).toEqual({ code: 0, stderr: '' });
  },
);
