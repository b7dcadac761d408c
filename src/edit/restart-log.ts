/** Keeps the progress of a rolling restart in the coordinator, so that a rerun goes on from where it stopped. */
import type { RestartingServer, RestartRecord } from '../model/restart.js';
import type { Cluster } from '../product/cluster.js';
import type { Records } from '../zk-store/records.js';
import type { ServerSelection } from './server-selection.js';

/** The same command after this long is a new restart, for a new reason, and skips nothing. */
const LIFETIME_MS = 24 * 3_600_000;

export class RestartLog {
  /** Whether an unfinished run named the same servers. */
  isRerun = false;
  private hasBegun = false;
  private records: Records | undefined;
  private record: RestartRecord = { runs: [], servers: [] };

  constructor(private readonly cluster: Cluster) {}

  /** Whether this run, or the one that it continues, has got as far as a restart. */
  get isUnderWay(): boolean {
    return this.isRerun || this.hasBegun;
  }

  /** Gives those of `selected` that are still to be restarted. Writes nothing. */
  async open(named: ServerSelection, selected: readonly string[], fromStart: boolean): Promise<readonly string[]> {
    this.records = await this.cluster.records();
    if (this.records === undefined)
      this.cluster.report.warn('without its coordinator, a restart keeps no record, and a rerun would start over');
    const isRecent = ({ at }: { readonly at: string }): boolean => Date.now() - Date.parse(at) < LIFETIME_MS;
    const { runs = [], servers = [] } = (await this.records?.readRestarts()) ?? {};
    const selection = [...named.groups, ...named.servers].sort().join();
    const earlier = runs.filter(isRecent).find((run) => run.selection === selection);
    const left = fromStart ? [] : selected.filter((server) => earlier?.pending.includes(server));
    this.isRerun = left.length > 0;
    const run = { selection, at: new Date().toISOString(), pending: this.isRerun ? left : selected };
    this.record = {
      runs: [...runs.filter((other) => isRecent(other) && other !== earlier), run],
      servers: servers.filter(isRecent),
    };
    return run.pending;
  }

  /** Set from the start of a server's restart until it is in sync again. */
  find(server: string): RestartingServer | undefined {
    return this.record.servers.find((each) => each.server === server);
  }

  begin(restarting: RestartingServer): Promise<void> {
    this.hasBegun = true;
    const { runs, servers } = this.record;
    return this.store({ runs, servers: [...servers.filter(({ server }) => server !== restarting.server), restarting] });
  }

  /** The restart counts for every unfinished run, since each began before it. */
  finish(server: string): Promise<void> {
    const runs = this.record.runs.map((run) => ({ ...run, pending: run.pending.filter((each) => each !== server) }));
    return this.store({
      runs: runs.filter(({ pending }) => pending.length > 0),
      servers: this.record.servers.filter((each) => each.server !== server),
    });
  }

  private async store(record: RestartRecord): Promise<void> {
    this.record = record;
    await this.records?.writeRestarts(record.runs.length + record.servers.length > 0 ? record : undefined);
  }
}
