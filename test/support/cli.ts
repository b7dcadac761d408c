import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { join } from 'node:path';
import { PassThrough, Readable } from 'node:stream';
import { text } from 'node:stream/consumers';
import { onCleanup, signalGroup, supervise } from './cleanup.js';
import { projectRoot } from './programs.js';
import { parseIfJson } from './wire.js';

export const CLI_PATH = join(projectRoot, 'dist/bin/codis-admin.js');

/** Numbers are allowed, to spare the quotes. */
export type CliArgs = readonly (string | number)[];

export interface CliOptions {
  /** Added to an environment that has no CODIS_* or colour variable. */
  readonly env?: Record<string, string | undefined>;
  readonly stdin?: string;
}

export interface CliResult {
  /** Null when a signal ended the process. */
  readonly code: number | null;
  readonly stdout: string;
  readonly stderr: string;
  /** Parsed stdout; undefined unless it is one JSON document. */
  readonly json: any;
}

export interface CliProcess {
  readonly pid: number;
  readonly done: Promise<CliResult>;
  kill(signal?: NodeJS.Signals): void;
  /** Match all the output so far, and reject if the process ends with no match. */
  waitForStderr(pattern: RegExp): Promise<RegExpExecArray>;
  waitForStdout(pattern: RegExp): Promise<RegExpExecArray>;
}

export function cleanEnv(extra: CliOptions['env']): NodeJS.ProcessEnv {
  const inherited = Object.entries(process.env).filter(([name]) => !/^(CODIS_.*|NO_COLOR|FORCE_COLOR|CI)$/.test(name));
  return { ...Object.fromEntries(inherited), ...extra };
}

/** Starts the built CLI, or an installed `program`, as a child process. */
export function spawnCli(
  args: CliArgs,
  { env, stdin, cwd, program }: CliOptions & { cwd?: string; program?: string } = {},
): CliProcess {
  // The host's extra certificates would only slow each start.
  env = cleanEnv({ NODE_EXTRA_CA_CERTS: undefined, ...env });
  const child = spawn(program ?? process.execPath, [...(program ? [] : [CLI_PATH]), ...args.map(String)], {
    env,
    cwd,
    detached: true,
  });
  supervise(child);
  const pid = child.pid ?? 0;
  onCleanup(() => signalGroup(pid, 'SIGKILL'));
  // The CLI may end without reading its input.
  child.stdin.on('error', () => {}).end(stdin);

  const output = { stdout: '', stderr: '' };
  for (const name of ['stdout', 'stderr'] as const) {
    child[name].setEncoding('utf8').on('data', (chunk: string) => (output[name] += chunk));
  }
  const done = once(child, 'close').then(([code]) => ({ code, ...output, json: parseIfJson(output.stdout) }));

  function waitForOutput(name: 'stdout' | 'stderr', pattern: RegExp): Promise<RegExpExecArray> {
    return new Promise((resolve, reject) => {
      const look = (): void => {
        const match = pattern.exec(output[name]);
        if (match !== null) resolve(match);
      };
      look();
      child[name].on('data', look);
      void done.then(({ code }) =>
        reject(new Error(`exit ${code} before ${pattern}:\n${output.stdout}${output.stderr}`)),
      );
    });
  }

  return {
    pid,
    done,
    kill: (signal = 'SIGTERM') => signalGroup(pid, signal),
    waitForStderr: (pattern) => waitForOutput('stderr', pattern),
    waitForStdout: (pattern) => waitForOutput('stdout', pattern),
  };
}

/** Runs the built CLI as a child process, to its end. */
export function runCli(args: CliArgs, options?: CliOptions & { cwd?: string }): Promise<CliResult> {
  return spawnCli(args, options).done;
}

/** Runs the CLI's `main` in this process, which is much quicker. Abort `signal` with 'SIGINT' or 'SIGTERM'. */
export async function runInProcess(
  args: CliArgs,
  { env, stdin = '', signal = new AbortController().signal }: CliOptions & { signal?: AbortSignal } = {},
): Promise<CliResult> {
  const { main } = await import('../../src/commands/main.js');
  const streams = { stdin: Readable.from([Buffer.from(stdin)]), stdout: new PassThrough(), stderr: new PassThrough() };
  const printed = Promise.all([text(streams.stdout), text(streams.stderr)]);
  const code = await main({ argv: args.map(String), env: cleanEnv(env), ...streams, signal });
  streams.stdout.end();
  streams.stderr.end();
  const [stdout, stderr] = await printed;
  return { code, stdout, stderr, json: parseIfJson(stdout) };
}

/** Passes a result on if its exit code is 0, and else throws with the output. */
export function succeeded(result: CliResult): CliResult {
  if (result.code !== 0) throw new Error(`codis-admin exited with ${result.code}:\n${result.stdout}${result.stderr}`);
  return result;
}
