import type { Edit, Outcome } from '../edit/edit.js';
import type { Order } from '../edit/steer.js';
import { callerOf } from '../model/audit.js';
import type { Caller } from '../model/audit.js';
import type { MoveStatus } from '../model/run.js';
import type { Settings } from '../model/settings.js';
import { productFlags } from '../model/shell.js';
import { parseProductName } from '../model/topology.js';
import type { Plan } from '../product/backend.js';
import type { Cluster } from '../product/cluster.js';
import { joinLines } from '../terminal/layout.js';
import { changeLines, forecastView, totalsLine } from '../terminal/plan.js';
import { printable } from '../terminal/printable.js';
import type { Screen } from '../terminal/screen.js';
import type { Result, Terminal } from '../terminal/terminal.js';
import { overridesShell, resolveSettings } from './settings.js';
import type { GlobalOptions } from './settings.js';

/** `on-terminal` lets a script go ahead without `--yes`. */
type ConfirmPolicy = boolean | 'on-terminal';

export interface EditRequest extends Omit<Edit, 'dryRun' | 'confirm'> {
  /** What to say when the result already holds. */
  readonly unchanged: string;
  /** Show the plan and ask: for a plan that the command worked out itself, or one that destroys something. */
  readonly ask?: ConfirmPolicy | (() => ConfirmPolicy);
  /** Shown above the changes, wherever they are previewed. */
  preview?(screen: Screen, plan: Plan): string;
  /** More fields for the JSON document. */
  json?(outcome: Outcome): Record<string, unknown>;
}

/** What a command is about to do, or in a dry run would do: an edit, or an order to the running move. */
export type Proposal = Outcome | Readonly<{ order: Order; status: MoveStatus; lines: readonly string[] }>;

/** Set when the page of `serve` runs the command. */
interface PageRequest {
  readonly caller: Caller;
  /** Throws to keep the command from going on. */
  readonly review: (proposal: Proposal) => void;
}

/** What a command is given. Nothing connects until it is used. */
export class Session {
  /** Arguments to keep out of the history and the lock. Add them before the first call of `cluster`. */
  readonly passwords: string[] = [];
  private opened: Cluster | undefined;

  constructor(
    readonly terminal: Terminal,
    readonly options: GlobalOptions,
    readonly settings: Settings,
    readonly page?: PageRequest,
  ) {}

  /** `product` is for the commands that name theirs as an argument; the first call decides. */
  async cluster(product?: string): Promise<Cluster> {
    const [{ Cluster }, { openBackend }] = await Promise.all([
      import('../product/cluster.js'),
      import('../dashboard/open-backend.js'),
    ]);
    const settings = product === undefined ? this.settings : { ...this.settings, product: parseProductName(product) };
    const { argv, env, signal } = this.terminal.io;
    const caller = this.page?.caller ?? callerOf(settings, argv, env, this.passwords);
    return (this.opened ??= new Cluster(settings, this.terminal, signal, caller, openBackend));
  }

  async edit(request: EditRequest): Promise<Result> {
    const { editCluster } = await import('../edit/edit.js');
    const dryRun = this.options.dryRun === true;
    const confirm = async (plan: Plan): Promise<void> => {
      this.page?.review(plan);
      const ask = typeof request.ask === 'function' ? request.ask() : request.ask;
      if (ask === 'on-terminal' ? !this.terminal.canAsk : !ask) return;
      await this.confirm((screen) => preview(screen, request, plan, 'will'));
    };
    const outcome = await editCluster(await this.cluster(), { ...request, dryRun, confirm });
    if (dryRun) this.page?.review(outcome);
    const { changes, estimate, moved } = outcome;
    return {
      json: {
        /** Whether anything was done. False in a dry run. */
        changed: !dryRun && changes.length > 0,
        /** Whether `--dry-run` was given. */
        dryRun,
        /** Those that were made or would be, in order. Empty if there is nothing to do. */
        changes,
        estimate,
        moved,
        ...request.json?.(outcome),
      },
      text(screen) {
        if (changes.length === 0) return `Nothing to do: ${printable(request.unchanged)}.`;
        if (dryRun)
          return joinLines(preview(screen, request, outcome, 'would'), estimate && forecastView(screen, estimate));
        return joinLines(changeLines(screen.style.green('done:'), changes), moved && totalsLine(screen, moved));
      },
    };
  }

  /** Shows a plan, and asks unless `--yes` has answered. */
  async confirm(plan: (screen: Screen) => string): Promise<void> {
    if (!this.options.yes) await this.terminal.confirm(plan);
    else if (!this.options.quiet) this.terminal.show(plan);
  }

  async close(): Promise<void> {
    await this.opened?.close();
  }
}

export async function withSession<T>(
  terminal: Terminal,
  options: GlobalOptions,
  run: (session: Session) => T | Promise<T>,
  env = terminal.io.env,
): Promise<T> {
  const session = new Session(terminal, options, await resolveSettings(options, env));
  if (overridesShell(options, env)) terminal.commandFlags = productFlags(session.settings);
  try {
    return await run(session);
  } finally {
    await session.close();
  }
}

function preview(screen: Screen, request: EditRequest, plan: Plan, label: string): string {
  return joinLines(request.preview?.(screen, plan), changeLines(screen.style.yellow(label), plan.changes));
}
