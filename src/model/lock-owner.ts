/** Whoever holds a product's `topom` node. */
export interface LockOwner {
  /** `unknown` when the node cannot be parsed. */
  readonly kind: 'dashboard' | 'codis-admin' | 'unknown';
  readonly token: string;
  /** A dashboard's HTTP address; empty for this tool. */
  readonly adminAddress: string;
  readonly hostname?: string;
  readonly pid?: number;
  readonly startedAt?: Date;
  /** These three are set only when the owner is a run of this tool. */
  readonly user?: string;
  readonly command?: string;
  readonly reason?: string;
  /** Absent where the coordinator cannot tell, as for a dashboard, whose node outlives it. */
  readonly alive?: boolean;
}

/** An owner in a JSON document. Null means unknown, or none. */
export interface LockStatus {
  readonly kind: LockOwner['kind'];
  readonly adminAddress: string | null;
  readonly hostname: string | null;
  readonly pid: number | null;
  readonly startedAt: string | null;
  readonly ageMs: number | null;
  readonly alive: boolean | null;
  readonly user: string | null;
  readonly command: string | null;
  readonly reason: string | null;
}

export function lockStatus(owner: LockOwner, now = new Date()): LockStatus {
  const { kind, startedAt } = owner;
  return {
    kind,
    adminAddress: owner.adminAddress || null,
    hostname: owner.hostname ?? null,
    pid: owner.pid ?? null,
    startedAt: startedAt?.toISOString() ?? null,
    ageMs: startedAt ? Math.max(0, now.getTime() - startedAt.getTime()) : null,
    alive: owner.alive ?? null,
    user: owner.user ?? null,
    command: owner.command ?? null,
    reason: owner.reason ?? null,
  };
}
