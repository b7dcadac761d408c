/** Runs a program of the operator's, with no shell and under a deadline. */
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { access, constants, stat } from 'node:fs/promises';
import type { Socket } from 'node:net';
import { delimiter, resolve } from 'node:path';
import { passwordsIn, withoutPasswords } from '../model/audit.js';
import { failed, messageOf, usage } from '../model/errors.js';
import { formatDuration } from '../model/quantities.js';
import { endsWithin, throwIfStopped } from '../model/stop.js';
import type { Context } from './context.js';

export interface Program {
  readonly path: string;
  readonly env: Readonly<Record<string, string | undefined>>;
  readonly timeoutMs: number;
}

/** Between SIGTERM and SIGKILL. */
const GRACE_MS = 2000;
/** How long output may follow the exit. A server that the program has started holds the pipes open for ever. */
const LAST_OUTPUT_MS = 100;
const KEPT_OUTPUT = 4096;
const QUOTED_OUTPUT = 300;

/** The absolute path of an executable file. A name with no slash is looked for in `PATH`. */
export async function findProgram(name: string, env: Program['env']): Promise<string> {
  const folders = name.includes('/') ? ['.'] : (env.PATH ?? '').split(delimiter).filter(Boolean);
  for (const path of folders.map((folder) => resolve(folder, name))) {
    const isExecutable = await Promise.all([stat(path), access(path, constants.X_OK)]).then(
      ([stats]) => stats.isFile(),
      () => false,
    );
    if (isExecutable) return path;
  }
  // The name is left out, since a command line that was given in its place may hold a password.
  throw usage('bad-program', `--exec names no executable file${name.includes('/') ? '' : ' in PATH'}`, {
    hint: 'give the path of one program, such as ./restart.sh; it gets no arguments and no shell, so put those in a script',
  });
}

/** Fails unless it exits 0. At the deadline or on a signal it is killed, with all that it has started. */
export async function runProgram({ settings, report, signal }: Context, program: Program): Promise<void> {
  const { path, env, timeoutMs } = program;
  throwIfStopped(signal);
  // In a process group of its own, so that its children can be killed with it.
  const child = spawn(path, [], { env, detached: true, stdio: ['ignore', 'pipe', 'pipe'] });
  let output = '';
  // Hidden before the cut, which could leave the end of a password.
  const keep = (text: string): void => {
    output = withoutPasswords(output + text, settings, passwordsIn(env)).slice(-KEPT_OUTPUT);
  };
  for (const pipe of [child.stdout, child.stderr]) {
    pipe.setEncoding('utf8').on('data', keep);
    (pipe as Socket).unref();
  }
  const closed = new Promise((done) => child.once('close', done));
  const deadline = AbortSignal.timeout(timeoutMs);
  let failure: string | undefined;
  try {
    await once(child, 'exit', { signal: AbortSignal.any([signal, deadline]) });
    if (child.signalCode !== null) failure = `was killed by ${child.signalCode}`;
    else if (child.exitCode !== 0) failure = `exited with ${child.exitCode}`;
  } catch (error) {
    failure = deadline.aborted
      ? `did not end in ${formatDuration(timeoutMs)}, and was killed`
      : `could not be started: ${messageOf(error)}`;
    signalGroup(child.pid, 'SIGTERM');
    await endsWithin(closed, GRACE_MS);
    signalGroup(child.pid, 'SIGKILL');
    throwIfStopped(signal);
  }
  await endsWithin(closed, LAST_OUTPUT_MS);
  const lines = output.split(/[\r\n]+/).filter((line) => line.trim() !== '');
  for (const line of lines) report.detail(line);
  if (failure === undefined) return;
  const lastLine = lines.at(-1)?.slice(0, QUOTED_OUTPUT);
  throw failed('program-failed', `${path} ${failure}${lastLine === undefined ? '' : `, after printing "${lastLine}"`}`);
}

function signalGroup(pid: number | undefined, signal: NodeJS.Signals): void {
  try {
    if (pid !== undefined) process.kill(-pid, signal);
  } catch {
    // Every process of the group has ended.
  }
}
