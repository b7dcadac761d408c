/** What the engine's thread and a worker thread tell each other. Each pass has a channel of its own. */
import type { MessagePort } from 'node:worker_threads';
import type { Context } from '../../clients/context.js';
import type { Login } from '../../clients/redis.js';
import type { CodisError } from '../../model/errors.js';
import type { Settings } from '../../model/settings.js';
import type { PageWork, TurnResult } from './turns.js';

/** The export `withWork` of a pass's module. It connects, calls `use`, and closes what it has opened. */
export type WithWork<Plan> = (context: Context, plan: Plan, use: (work: PageWork) => Promise<void>) => Promise<void>;

export interface Start {
  readonly port: MessagePort;
  readonly moduleUrl: string;
  readonly plan: unknown;
  readonly settings: Settings;
  readonly login: Login;
  /** By address, as `scriptCounterOf` gives them. */
  readonly scriptCounters: ReadonlyMap<string, Int32Array>;
}

/** One for the start and one for each turn, with reports in between. */
export type Answer =
  | { readonly result: TurnResult | undefined }
  | { readonly report: 'note' | 'warn' | 'detail'; readonly message: string }
  | { readonly failure: Pick<CodisError, 'kind' | 'code' | 'message' | 'hint' | 'cause'> }
  | { readonly bug: unknown };
