/**
 * Redis 3.2 sends no keyspace event for a few commands, so nothing names their keys when a script runs them. The server
 * counts their calls, though, and a call that the replication stream lacks may be such a write.
 */
import { scriptsSentTo } from '../../clients/redis.js';
import type { Calls } from './flush-counter.js';

export const SILENT_COMMANDS = ['PERSIST', 'RESTORE', 'MOVE'];

export class SilentCommands {
  /** By name, the server's count if the stream had every call. */
  private readonly expected = new Map<string, number>();
  private othersScripts = 0;
  /** The stream has shown that an application uses scripts. */
  hasSeenScripts = false;

  constructor(private readonly address: string) {}

  /** `ownScripts` is how many this process had sent when it asked for the counts. */
  startFrom(calls: Calls, ownScripts: number): void {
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
  findUnseen(calls: Calls): string | undefined {
    const runsScripts = this.hasSeenScripts || scriptsRun(calls) - scriptsSentTo(this.address) > this.othersScripts;
    return runsScripts ? [...this.expected].find(([name, count]) => calls(name.toLowerCase()) > count)?.[0] : undefined;
  }
}

function scriptsRun(calls: Calls): number {
  return calls('eval') + calls('evalsha');
}
