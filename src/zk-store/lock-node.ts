/** The contents of a lock node (`topom`), and whether the process that wrote it is still running. */
import { randomBytes } from 'node:crypto';
import { readFileSync, readlinkSync } from 'node:fs';
import { hostname, type } from 'node:os';
import * as v from 'valibot';
import type { Caller } from '../model/audit.js';
import { formatCodisJson } from '../model/codis-json.js';
import type { LockOwner } from '../model/lock-owner.js';

const OURS = 'codis-admin';

const Topom = v.pipe(
  v.string(),
  v.parseJson(),
  v.object({
    token: v.string(),
    start_time: v.nullish(v.string(), ''),
    admin_addr: v.nullish(v.string(), ''),
    pid: v.fallback(v.optional(v.pipe(v.number(), v.integer(), v.minValue(1))), undefined),
    owner: v.fallback(v.optional(v.string()), undefined),
    hostname: v.fallback(v.optional(v.string()), undefined),
    boot_id: v.optional(v.string()),
    pid_namespace: v.optional(v.string()),
    start_ticks: v.optional(v.string()),
    user: v.optional(v.string()),
    command: v.optional(v.string()),
    reason: v.optional(v.string()),
  }),
);

/** In a dashboard's format, so that a dashboard that starts meanwhile can report who holds the lock. Each is unique. */
export function newLockNode(product: string, caller?: Caller): Buffer {
  const { pid, ...identity } = ownIdentity();
  const topom = {
    token: randomBytes(16).toString('hex'),
    start_time: new Date().toISOString().replace('T', ' ').replace('Z', ' +0000 UTC'),
    admin_addr: '',
    product_name: product,
    pid,
    pwd: '',
    sys: type(),
    owner: OURS,
    ...identity,
    user: caller?.user,
    command: caller?.command,
    reason: caller?.reason ?? undefined,
  };
  return Buffer.from(formatCodisJson(topom));
}

/** Where locks lapse by themselves, one of ours that is still there counts as alive unless its process is seen gone. */
export function parseLockNode(data: Buffer, locksLapse: boolean): LockOwner {
  const { success, output } = v.safeParse(Topom, data.toString());
  if (!success) return { kind: 'unknown', token: '', adminAddress: '' };
  const { token, admin_addr: adminAddress, hostname, pid } = output;
  const owner = { token, adminAddress, hostname, pid, startedAt: parseGoTime(output.start_time) };
  if (output.owner !== OURS || hostname === undefined || pid === undefined) return { kind: 'dashboard', ...owner };
  const running = isRunning({ ...output, hostname, pid }, !locksLapse);
  const { user, command, reason } = output;
  return { kind: OURS, ...owner, user, command, reason, alive: running ?? (locksLapse ? true : undefined) };
}

/** A dashboard keeps its token when it restarts, but not its pid and start time. */
export function sameOwner(a: LockOwner, b: LockOwner): boolean {
  return (
    a.kind === b.kind && a.token === b.token && a.pid === b.pid && a.startedAt?.getTime() === b.startedAt?.getTime()
  );
}

/** Reads `2024-05-01 17:15:57.427597999 +0800 CST m=+0.01`. */
function parseGoTime(text: string): Date | undefined {
  const [, day, time, hours, minutes] = /^(\S+) (\S+) ([+-]\d\d)(\d\d)/.exec(text) ?? [];
  const date = new Date(`${day}T${time}${hours}:${minutes}`);
  return Number.isNaN(date.getTime()) ? undefined : date;
}

/** Stored in the lock. The optional fields come from Linux's /proc. */
export interface ProcessIdentity {
  readonly hostname: string;
  readonly pid: number;
  readonly boot_id?: string;
  /** Containers can share a host name and a kernel, and still not see each other's processes. */
  readonly pid_namespace?: string;
  /** Distinguishes the process from a later one with the same pid. */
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
 * machine only when `onThisDisk` says that the identity was read from a local file.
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
