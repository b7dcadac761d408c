/** What an unfinished `server restart` leaves for its rerun. Times are in ISO 8601. */

export interface RestartRecord {
  readonly runs: readonly UnfinishedRestart[];
  readonly servers: readonly RestartingServer[];
}

export interface UnfinishedRestart {
  /** The groups and servers that the command named, by which a rerun is recognized. */
  readonly selection: string;
  readonly at: string;
  /** The servers that are not yet restarted and in sync again. */
  readonly pending: readonly string[];
}

/** A replica that was in sync when it was handed to the operator's program. */
export interface RestartingServer {
  readonly server: string;
  readonly at: string;
  readonly runId: string;
  /** This process of the master has every key that the replica had. */
  readonly masterRunId: string;
  /** Whether to turn replica reads on again. */
  readonly replicaReads: boolean;
}
