import { type ChildProcess, spawn } from 'node:child_process';
import { once } from 'node:events';
import { closeSync, openSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { onCleanup, signalGroup, supervise } from './cleanup.js';
import { waitFor } from './wait.js';

/** A server process on loopback. */
export interface Daemon {
  readonly address: string;
  readonly port: number;
  /** Changes on `restart`. */
  readonly pid: number;
  readonly running: boolean;
  /** Its working directory, which a restart keeps. */
  readonly dir: string;
  /** What it has printed so far. */
  log(): string;
  /** An orderly shutdown (SIGTERM). Does nothing when it has ended. */
  stop(): Promise<void>;
  /** A crash (SIGKILL). */
  kill(): Promise<void>;
  /** SIGSTOP: connections are accepted, and never answered. */
  freeze(): void;
  thaw(): void;
  /** Kills it if it runs, then starts it on the same port. */
  restart(): Promise<void>;
}

export interface DaemonSpec {
  readonly command: readonly string[];
  readonly port: number;
  readonly dir: string;
  /** Polled until it is true. */
  readonly isReady: () => Promise<boolean>;
}

const STOP_GRACE_MS = 5000;

export async function startDaemon({ command, port, dir, isReady }: DaemonSpec): Promise<Daemon> {
  const [program = '', ...args] = command;
  const logFile = join(dir, 'output.log');
  const log = (): string => readFileSync(logFile, 'utf8');
  let child: ChildProcess;
  const isRunning = (): boolean => child.pid !== undefined && child.exitCode === null && child.signalCode === null;
  const signal = (name: NodeJS.Signals): void => signalGroup(child.pid ?? 0, name);

  async function start(): Promise<void> {
    const output = openSync(logFile, 'a');
    // Loading these certificates would triple the start-up time of a stand-in.
    const env = { ...process.env, NODE_EXTRA_CA_CERTS: undefined };
    child = spawn(program, args, { cwd: dir, env, detached: true, stdio: ['ignore', output, output] });
    closeSync(output);
    supervise(child);
    await once(child, 'spawn');
    await waitFor(async () => !isRunning() || (await isReady()));
    if (!isRunning()) throw new Error(`${command.join(' ')} ended at once:\n${log().slice(-2000)}`);
  }

  async function end(how: NodeJS.Signals): Promise<void> {
    if (!isRunning()) return;
    const exited = once(child, 'exit');
    signal(how);
    signal('SIGCONT');
    const impatience = setTimeout(() => signal('SIGKILL'), STOP_GRACE_MS);
    await exited;
    clearTimeout(impatience);
  }

  onCleanup(() => end('SIGKILL'));
  await start();
  return {
    address: `127.0.0.1:${port}`,
    port,
    dir,
    get pid() {
      return child.pid ?? 0;
    },
    get running() {
      return isRunning();
    },
    log,
    stop: () => end('SIGTERM'),
    kill: () => end('SIGKILL'),
    freeze: () => signal('SIGSTOP'),
    thaw: () => signal('SIGCONT'),
    restart: () => end('SIGKILL').then(start),
  };
}
