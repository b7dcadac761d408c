/** How the members of a ZooKeeper or etcd ensemble are. */
import { CodisError } from './errors.js';

export interface MemberStatus {
  readonly address: string;
  /** `not-serving` answers, and is in no quorum. */
  readonly state: 'up' | 'not-serving' | 'unreachable';
  /** Null unless it is up. */
  readonly role: 'leader' | 'follower' | 'observer' | 'standalone' | null;
  /** The round trip of one question, on a new connection. */
  readonly latencyMs: number | null;
  /** Why it is not up. */
  readonly error: string | null;
}

export interface CoordinatorStatus {
  readonly kind: 'zookeeper' | 'etcd';
  /** Whether any member serves. They know best, since the address need not list them all. */
  readonly quorum: boolean;
  readonly members: readonly MemberStatus[];
}

export const COORDINATOR_NAMES = { zookeeper: 'ZooKeeper', etcd: 'etcd' } as const;

/** The metadata could not be read, and this is what the members said. */
export class CoordinatorLostError extends CodisError {
  constructor(
    cause: CodisError,
    readonly coordinator: CoordinatorStatus,
  ) {
    super(cause.kind, cause.code, cause.message, { hint: cause.hint, cause });
  }
}

/** If no member answers, the address or the network is as likely at fault as the ensemble. */
export function hasLostQuorum({ quorum, members }: CoordinatorStatus): boolean {
  return !quorum && members.some(({ state }) => state === 'not-serving');
}
