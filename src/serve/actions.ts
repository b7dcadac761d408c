/** Previews the page's actions, and runs those that are confirmed. What is safe is for the command to say. */
import { randomUUID } from 'node:crypto';
import { failed, messageOf, refused } from '../model/errors.js';
import type {
  ActionError,
  ActionName,
  CommandError,
  CommandMessage,
  DryRun,
  Job,
  Preview,
} from '../model/page-actions.js';
import type { Settings } from '../model/settings.js';
import { productFlags, shellWord } from '../model/shell.js';
import { throwIfStopped } from '../model/stop.js';
import { lineOf, reasonWords } from './action-lines.js';
import { actionError } from './hints.js';
import type { Log } from './status-cache.js';

/** What a dry run showed: its changes, and digests of the state that it planned them on. */
export interface Approval {
  readonly changes: readonly string[];
  readonly states: readonly string[];
}

export interface CommandRequest {
  readonly argv: readonly string[];
  /** For the lock and the history. */
  readonly user: string;
  /** Without one, it is a dry run. With one, the command fails with `plan-stale` rather than do anything else. */
  readonly approval?: Approval;
}

export type CommandEvent = Readonly<{ event: 'begun' } | { event: 'message'; message: CommandMessage }>;

export type CommandEnd =
  | Readonly<{ ok: true; changed: boolean; summary: string; dryRun: DryRun; approval: Approval }>
  | Readonly<{ ok: false; stopped: boolean; error: CommandError }>;

/** Runs a command line to its end. The signal stops it at a safe point. */
export type CommandRunner = (
  request: CommandRequest,
  signal: AbortSignal,
  onEvent: (event: CommandEvent) => void,
) => Promise<CommandEnd>;

interface ActionOptions {
  readonly runCommand: CommandRunner;
  readonly settings: Settings;
  /** Aborts when `serve` stops. */
  readonly signal: AbortSignal;
  readonly log: Log;
  /** Resolves once the page would show the effect of a command that has just ended. */
  refresh(): Promise<void>;
}

interface Previewed {
  readonly movesSlots: boolean;
  readonly argv: readonly string[];
  readonly approval: Approval;
  readonly expiresAtMs: number;
}

/** An older forecast is too old to decide by. */
const PREVIEW_LIFE_MS = 600_000;
const MAX_PREVIEWS = 100;
const MAX_ENDED_JOBS = 20;
const MAX_MESSAGES = 20;
const MAX_COMMANDS = 16;

export class Actions {
  private readonly previews = new Map<string, Previewed>();
  private readonly jobsById = new Map<string, Job>();
  private readonly commands = new Set<Promise<CommandEnd>>();

  constructor(private readonly options: ActionOptions) {}

  /** Newest first. */
  get jobs(): Job[] {
    return [...this.jobsById.values()].reverse();
  }

  async preview(
    action: ActionName,
    values: Readonly<Record<string, string>>,
    { user, signal }: { readonly user: string; readonly signal: AbortSignal },
  ): Promise<Preview | { error: ActionError }> {
    const argv = lineOf(action, values);
    let messages: readonly CommandMessage[] = [];
    const end = await this.start({ argv, user }, signal, (event) => {
      if (event.event === 'message') messages = [...messages, event.message].slice(-MAX_MESSAGES);
    });
    if (!end.ok) return { error: actionError(end.error, this.options.settings) };
    const { approval, dryRun, summary } = end;
    const id = randomUUID();
    if (dryRun.changes.length > 0) {
      const expiresAtMs = performance.now() + PREVIEW_LIFE_MS;
      this.previews.set(id, { movesSlots: dryRun.forecast !== null, argv, approval, expiresAtMs });
      for (const old of [...this.previews.keys()].slice(0, -MAX_PREVIEWS)) this.previews.delete(old);
    }
    const command = ['codis-admin', ...argv.map(shellWord), productFlags(this.options.settings)].join(' ');
    return { id, command, ...dryRun, messages, summary };
  }

  /** Returns at once: the job goes on whatever becomes of the request. A repeated request gets the same job. */
  confirm(id: string, reason: string, user: string): Job {
    const started = this.jobsById.get(id);
    if (started !== undefined) return started;
    const previewed = this.previews.get(id);
    if (previewed === undefined || performance.now() > previewed.expiresAtMs) {
      throw refused('preview-expired', 'the preview has expired', { hint: 'preview it again' });
    }
    const { movesSlots, approval } = previewed;
    const argv = [...previewed.argv, ...reasonWords(reason), '--yes'];
    const { log, signal, settings } = this.options;
    let job: Job = {
      id,
      movesSlots,
      changes: approval.changes,
      state: 'checking',
      messages: [],
      summary: '',
      error: null,
    };
    const update = (fields: Partial<Job>): void => void this.jobsById.set(id, (job = { ...job, ...fields }));
    const ended = this.start({ argv, user, approval }, signal, (event) => {
      if (event.event === 'begun') return update({ state: 'running' });
      update({ messages: [...job.messages, event.message].slice(-MAX_MESSAGES) });
      if (event.message.severity === 'warning') log.warn(event.message.text);
    });
    // The reason is left to the history, which hides any password in it.
    const what = `${user}: ${previewed.argv.map(shellWord).join(' ')}`;
    log.note(`confirmed by ${what}`);
    this.previews.delete(id);
    update({});
    void ended.then(async (end) => {
      if (end.ok) log.note(`done for ${what}`);
      else log.warn(`not done for ${what}: ${end.error.message}`);
      await this.options.refresh();
      update(outcomeOf(end, settings));
      const finished = this.jobs.filter(({ state }) => state !== 'checking' && state !== 'running');
      for (const old of finished.slice(MAX_ENDED_JOBS)) if (old.id !== id) this.jobsById.delete(old.id);
    });
    return job;
  }

  /** Waits for the commands, which the signal has told to stop at a safe point. */
  async drain(): Promise<void> {
    await Promise.all(this.commands);
  }

  /** Throws if the command cannot start now. The promise never rejects. */
  private start(...[request, signal, onEvent]: Parameters<CommandRunner>): Promise<CommandEnd> {
    throwIfStopped(this.options.signal);
    if (this.commands.size >= MAX_COMMANDS) {
      throw failed('too-many-actions', `${MAX_COMMANDS} actions are under way already`, { hint: 'try again' });
    }
    const ended = this.options
      .runCommand(request, signal, onEvent)
      .catch((error: unknown): CommandEnd => {
        const hint = 'codis-admin check';
        return { ok: false, stopped: false, error: { code: 'internal', message: messageOf(error), hint } };
      })
      .finally(() => this.commands.delete(ended));
    this.commands.add(ended);
    return ended;
  }
}

function outcomeOf(end: CommandEnd, settings: Settings): Partial<Job> {
  if (end.ok) return { state: end.changed ? 'done' : 'unchanged', changes: end.dryRun.changes, summary: end.summary };
  const error = actionError(end.error, settings);
  return { state: error.code === 'plan-stale' ? 'stale' : end.stopped ? 'stopped' : 'failed', error };
}
