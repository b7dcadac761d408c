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
  /** Absent where the coordinator cannot tell, as for a dashboard, whose node outlives it. */
  readonly alive?: boolean;
}
