/** Nothing that a test starts outlives it: `stopAll` runs after each file, and a watchdog covers a killed runner. */
import { type ChildProcess, spawn } from 'node:child_process';
import { mkdtempSync } from 'node:fs';
import type { Socket } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';

/** Each line of input lists the live process groups. The input ends when this process does, however it dies. */
const WATCHDOG = `
  while read -r line; do groups=$line; done
  for group in $groups; do kill -s KILL -- "-$group"; done
  rm -rf "$1" || { sleep 1; rm -rf "$1"; }`;

const liveGroups = new Set<number>();
const cleanups: (() => unknown)[] = [];
let watchdog: { root: string; input: Socket } | undefined;

function startWatchdog(): { root: string; input: Socket } {
  const root = mkdtempSync(join(tmpdir(), 'codis-admin-'));
  const child = spawn('sh', ['-c', WATCHDOG, 'watchdog', root], {
    detached: true,
    stdio: ['pipe', 'ignore', 'ignore'],
  });
  child.unref();
  return { root, input: (child.stdin as Socket).unref() };
}

/** A new empty directory, deleted when this process ends. */
export function tempDir(): string {
  watchdog ??= startWatchdog();
  return mkdtempSync(join(watchdog.root, 'tmp-'));
}

/** Ties a child that was spawned `detached`, and its own children, to the life of this process. */
export function supervise(child: ChildProcess): void {
  const { pid } = child;
  if (pid === undefined) return;
  const { input } = (watchdog ??= startWatchdog());
  const report = (): boolean => input.write(`${[...liveGroups].join(' ')}\n`);
  liveGroups.add(pid);
  report();
  child.once('exit', () => {
    signalGroup(pid, 'SIGKILL');
    liveGroups.delete(pid);
    report();
  });
}

/** Signals a supervised child and its own children, unless it has ended. */
export function signalGroup(pid: number, signal: NodeJS.Signals): void {
  try {
    if (liveGroups.has(pid)) process.kill(-pid, signal);
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code !== 'ESRCH') throw error;
  }
}

/** Adds a step to `stopAll`. */
export function onCleanup(cleanup: () => unknown): void {
  cleanups.push(cleanup);
}

/** Ends everything that this process has started, latest first. */
export function stopAll(): Promise<void> {
  return stopFrom(0);
}

/** Ends what `work` started, once it is over, and nothing older. */
export function withOwnCleanup<T>(work: () => Promise<T>): Promise<T> {
  const older = cleanups.length;
  return work().finally(() => stopFrom(older));
}

async function stopFrom(index: number): Promise<void> {
  for (const cleanup of cleanups.splice(index).reverse()) await cleanup();
}
