import { execFileSync } from 'node:child_process';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { beforeAll, describe, expect, test } from 'vitest';
import { findOnPath, runInProcess, succeeded, tempDir } from '../support/index.js';

/** Types a line and a tab into an interactive shell, on a terminal that zsh lends, and prints what the line became. */
const TYPIST = `
zmodload zsh/zpty
zpty shell "$1"
zpty -w shell "$2; codis-admin() { echo \\"<\\$*>\\" RA''N; }; echo REA''DY"
zpty -r shell output '*READY*'
shift 2
for line; do
  zpty -w shell "codis-admin $line"$'\\t'
  zpty -r shell output '*> RAN*'
  print -r -- "\${\${output##*<}%%> RAN*}"
done
zpty -d shell`;

/** What is typed, and what a tab makes of it. */
const CASES = [
  ['slot-mi', 'slot-migrate'],
  ['key lo', 'key locate'],
  ['--product group --json key lo', '--product group --json key locate'],
  ['--zookeeper zk1:2181 key --auth=hot bi', '--zookeeper zk1:2181 key --auth=hot big'],
  ['key hot --max', 'key hot --max-commands'],
  ['key hot --dry', 'key hot --dry-run'],
  ['key big --max', 'key big --max'],
  ['slot-migrate --method se', 'slot-migrate --method semi-async'],
  ['slot-migrate --method=se', 'slot-migrate --method=semi-async'],
  ['slots -c dashb', 'slots -c dashboard.toml'],
  ['--product slot-mi', '--product slot-mi'],
  ['key locate dashb', 'key locate dashb'],
  ['completion fi', 'completion fish'],
];
const typed = CASES.map(([line]) => line);
const expected = CASES.map(([, line]) => line);

let cwd: string;

function run(program: string, ...args: string[]): string[] {
  const env = { PATH: process.env.PATH, HOME: cwd, TERM: 'dumb' };
  return execFileSync(program, args, { cwd, env, encoding: 'utf8', timeout: 60_000 }).split('\n').slice(0, -1);
}

beforeAll(async () => {
  cwd = tempDir();
  writeFileSync(join(cwd, 'dashboard.toml'), '');
  for (const [shell, file] of Object.entries({ bash: 'script.bash', zsh: '_codis-admin', fish: 'script.fish' })) {
    writeFileSync(join(cwd, file), succeeded(await runInProcess(['completion', shell])).stdout);
  }
});

describe.runIf(findOnPath('zsh'))('on a terminal', () => {
  test.for([
    ['bash', 'bash --norc -i', 'source ./script.bash'],
    ['zsh, sourced', 'zsh -f -i', 'autoload compinit; compinit -u -D; source ./_codis-admin'],
    ['zsh, from fpath', 'zsh -f -i', 'fpath+=($PWD); autoload compinit; compinit -u -D'],
  ])('%s', ([, shell, setUp], { skip }) => {
    skip(!findOnPath(shell.split(' ')[0]));
    expect(run('zsh', '-f', '-c', TYPIST, 'typist', shell, setUp, ...typed)).toEqual(expected);
  });
});

test.runIf(findOnPath('fish'))('fish', () => {
  const script =
    'source script.fish; for line in $argv; echo (complete -C "codis-admin $line" | string split -f1 \\t); end';
  const offers = run('fish', '--no-config', '-c', script, '--', ...typed);
  expect(typed.map((line, index) => line.replace(/\S+$/, (word) => offers[index] || word))).toEqual(expected);
});

test('another shell is a usage error', async () => {
  expect(await runInProcess(['completion', 'csh'])).toMatchObject({
    code: 2,
    stderr: expect.stringContaining('bash, zsh, fish'),
  });
});
