/** Detects from INFO commandstats what a feed cannot see. The counts include calls by scripts and renamed commands. */
import { scriptsSentTo } from '../../clients/redis.js';
import type { RedisConnection } from '../../clients/redis.js';
import { callsOf, readInfo } from '../../clients/server-info.js';
import { sum } from '../../model/quantities.js';

export const FLUSHES = ['flushall', 'flushdb', 'swapdb', 'slotsdel'];

/** How often the server has run a command, by its lower-case name. */
export type CommandCounts = (command: string) => number;

/**
 * Returns a function that says whether a flush has run since it was last called. It misses one that CONFIG RESETSTAT
 * follows before the next call.
 */
export async function startFlushCounter(connection: RedisConnection): Promise<() => Promise<boolean>> {
  let last = await readCommandCounts(connection);
  return async () => {
    const now = await readCommandCounts(connection);
    const before = last;
    last = now;
    return hasFlushed(before, now);
  };
}

export function hasFlushed(before: CommandCounts, now: CommandCounts): boolean {
  return FLUSHES.some((name) => now(name) > 0 && (wereReset(before, now) || now(name) !== before(name)));
}

/** Each reading is itself a call of INFO, so that count stops growing only through a reset. */
export function wereReset(before: CommandCounts, now: CommandCounts): boolean {
  return now('info') <= before('info');
}

/** How many flushes the server has run since it started, or since its counts were reset. */
export async function countFlushes(connection: RedisConnection): Promise<number> {
  return sum(FLUSHES.map(await readCommandCounts(connection)));
}

export async function readCommandCounts(connection: RedisConnection): Promise<CommandCounts> {
  const info = await readInfo(connection, 'commandstats');
  return (command) => callsOf(info, command);
}

export const SILENT_COMMANDS = ['PERSIST', 'RESTORE', 'MOVE'];

/**
 * Redis 3.2 sends no keyspace event for a few commands, so nothing names their keys when a script runs them. The server
 * counts their calls, though, and a call that the replication stream lacks may be such a write.
 */
export class SilentCommands {
  /** By name, the server's count if the stream had every call. */
  private readonly expected = new Map<string, number>();
  private othersScripts = 0;
  /** The stream has shown that an application uses scripts. */
  hasSeenScripts = false;

  constructor(private readonly address: string) {}

  /** `ownScripts` is how many this process had sent when it asked for the counts. */
  startFrom(calls: CommandCounts, ownScripts: number): void {
    for (const name of SILENT_COMMANDS) this.expected.set(name, calls(name.toLowerCase()));
    this.othersScripts = scriptsRun(calls) - ownScripts;
  }

  /** For each command of the stream that the server counts under its own name. */
  replicated(name: string): void {
    const count = this.expected.get(name);
    if (count !== undefined) this.expected.set(name, count + 1);
  }

  /**
   * Call it once the stream has passed the moment of the counts. A client's call that changed nothing is not in the
   * stream either, so it names a command only where scripts run.
   */
  findUnseen(calls: CommandCounts): string | undefined {
    const runsScripts = this.hasSeenScripts || scriptsRun(calls) - scriptsSentTo(this.address) > this.othersScripts;
    return runsScripts ? [...this.expected].find(([name, count]) => calls(name.toLowerCase()) > count)?.[0] : undefined;
  }
}

function scriptsRun(calls: CommandCounts): number {
  return calls('eval') + calls('evalsha');
}
