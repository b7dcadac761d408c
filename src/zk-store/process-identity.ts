/** Tells whether the process that left a mark is still running. */
import { readFileSync, readlinkSync } from 'node:fs';
import { hostname } from 'node:os';

/** Stored in the lock. The optional fields come from Linux's /proc. */
export interface ProcessIdentity {
  readonly hostname: string;
  readonly pid: number;
  readonly boot_id?: string;
  /** Containers can share a host name and a kernel, and still not see each other's processes. */
  readonly pid_namespace?: string;
  /** Tells the process from a later one with the same pid. */
  readonly start_ticks?: string;
}

export function ownIdentity(): ProcessIdentity {
  return {
    hostname: hostname(),
    pid: process.pid,
    boot_id: ifReadable(() => readFileSync('/proc/sys/kernel/random/boot_id', 'utf8').trim()),
    pid_namespace: ifReadable(() => readlinkSync('/proc/self/ns/pid')),
    start_ticks: statusOf(process.pid)?.startTicks,
  };
}

/**
 * Undefined where this process cannot see the other. Machines can share a host name, so it counts as proof of one
 * machine only when `onThisDisk` says that the mark was found in a file.
 */
export function isRunning(other: ProcessIdentity, onThisDisk: boolean): boolean | undefined {
  const own = ownIdentity();
  if (other.hostname !== own.hostname) return undefined;
  if (own.boot_id === undefined || other.boot_id === undefined) {
    if (!onThisDisk) return undefined;
  } else if (other.boot_id !== own.boot_id) {
    return onThisDisk ? false : undefined;
  }
  if (other.pid_namespace !== own.pid_namespace) return undefined;
  try {
    process.kill(other.pid, 0);
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code === 'ESRCH') return false;
  }
  const status = statusOf(other.pid);
  if (status === undefined || other.start_ticks === undefined) return true;
  return !status.zombie && status.startTicks === other.start_ticks;
}

function statusOf(pid: number): { zombie: boolean; startTicks: string | undefined } | undefined {
  const line = ifReadable(() => readFileSync(`/proc/${pid}/stat`, 'utf8'));
  // The fields from the third on: the second is the program's name, which can hold anything.
  const fields = line?.slice(line.lastIndexOf(')') + 2).split(' ');
  return fields && { zombie: fields[0] === 'Z', startTicks: fields[19] };
}

function ifReadable(read: () => string): string | undefined {
  try {
    return read();
  } catch {
    return undefined;
  }
}
