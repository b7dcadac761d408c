/** The health of the members of a ZooKeeper or etcd ensemble. */
import { CodisError } from './errors.js';

export interface MemberStatus {
  readonly address: string;
  /** `not-serving` answers, and is in no quorum. */
  readonly state: 'up' | 'not-serving' | 'unreachable';
  /** Null unless it is up. */
  readonly role: 'leader' | 'follower' | 'observer' | 'standalone' | null;
  /** The round trip of one request, on a new connection. */
  readonly latencyMs: number | null;
  /** Why it is not up. */
  readonly error: string | null;
}

export interface CoordinatorStatus {
  readonly kind: 'zookeeper' | 'etcd';
  /** True if any member serves requests. Members are not counted, since the address need not list them all. */
  readonly quorum: boolean;
  readonly members: readonly MemberStatus[];
}

export const COORDINATOR_NAMES = { zookeeper: 'ZooKeeper', etcd: 'etcd' } as const;

/** The metadata could not be read. Carries the members' status. */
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
