/** The contents of `topom`. */
import { randomBytes } from 'node:crypto';
import { type } from 'node:os';
import * as v from 'valibot';
import { formatCodisJson } from '../model/codis-json.js';
import type { LockOwner } from '../model/lock-owner.js';
import type { Caller } from '../model/run.js';
import { isRunning, ownIdentity } from './process-identity.js';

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

/** In a dashboard's shape, so that one that starts meanwhile can say who is in its way. No two are alike. */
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
