/** Follows confirmed actions. They run in `serve`, so one that outlasts its dialog or its tab is reported here. */
import type { Job } from '../src/model/page-actions.js';
import { notice } from './dialog.js';
import { byId, element, update } from './dom.js';
import type { Child } from './dom.js';
import { sentence } from './format.js';
import { advice } from './parts.js';
import type { Tone } from './parts.js';
import { changeList, messageList } from './preview.js';
import { session } from './session.js';

const STATES: Readonly<Record<Job['state'], { tone: Tone; words: string }>> = {
  checking: { tone: 'busy', words: 'Checking the cluster again…' },
  running: { tone: 'busy', words: 'Under way…' },
  done: { tone: 'good', words: 'Done' },
  unchanged: { tone: 'unknown', words: 'Nothing was changed' },
  stale: { tone: 'warn', words: 'Not done' },
  stopped: { tone: 'warn', words: 'Stopped' },
  failed: { tone: 'bad', words: 'Not done' },
};

interface Follower {
  readonly id: string;
  readonly signal: AbortSignal;
  /** Undefined if the job can no longer be followed. */
  tell(job: Job | undefined): void;
}

export class Jobs {
  private jobs: readonly Job[] = [];
  /** Those that this tab has seen under way, and whose end nobody has dismissed. The history has the rest. */
  private readonly watched = new Set<string>();
  private follower: Follower | undefined;

  constructor(private readonly refreshView: () => Promise<void>) {
    byId('jobs').addEventListener('click', ({ target }) => {
      if (target instanceof HTMLButtonElement && this.watched.delete(target.dataset.job ?? '')) this.show();
    });
  }

  /** Until the signal aborts, the job is the follower's to show. */
  follow(follower: Follower): void {
    this.follower = follower;
    this.watched.add(follower.id);
  }

  async refresh(): Promise<void> {
    // One that starts to follow during the request may ask about a job that the answer does not have yet.
    const { follower } = this;
    const answer = session.isOpen ? await session.ask<Job[]>('jobs') : undefined;
    if (session.isOpen && answer?.error) return;
    const before = this.jobs;
    this.jobs = answer === undefined || answer.error ? [] : answer.body;
    for (const { id } of this.jobs.filter(isUnderWay)) this.watched.add(id);
    const hasEnded = (job: Job): boolean =>
      !isUnderWay(job) && !before.some((old) => old.id === job.id && !isUnderWay(old));
    if (this.jobs.some(hasEnded)) await this.refreshView();
    if (follower?.signal.aborted === false) {
      const job = this.jobs.find(({ id }) => id === follower.id);
      if (job === undefined || !isUnderWay(job)) {
        this.watched.delete(follower.id);
        this.follower = undefined;
      }
      follower.tell(job);
    }
    this.show();
  }

  private show(): void {
    const followed = this.follower?.signal.aborted === false ? this.follower.id : undefined;
    // A move's own card shows that it runs, and would only lack its warnings.
    const isOnMoveCard = ({ state, movesSlots, messages }: Job): boolean =>
      state === 'running' && movesSlots && messages.every(({ severity }) => severity !== 'warning');
    const shown = this.jobs.filter((job) => this.watched.has(job.id) && job.id !== followed && !isOnMoveCard(job));
    const dismiss = (job: Job): Child =>
      !isUnderWay(job) && element('button', { type: 'button', class: 'button', 'data-job': job.id }, 'Dismiss');
    const section = byId('jobs');
    section.hidden = shown.length === 0;
    update(
      section,
      shown.map((job) => element('div', { class: 'job' }, jobView(job), dismiss(job))),
    );
  }
}

function isUnderWay({ state }: Job): boolean {
  return state === 'checking' || state === 'running';
}

export function jobView({ state, changes, messages, summary, error }: Job): HTMLElement {
  const { tone, words } = STATES[state];
  return notice(
    tone,
    element('strong', {}, words),
    changeList(changes),
    summary !== '' && element('p', {}, summary),
    error && [element('p', {}, sentence(error.message)), state === 'failed' && advice(error.hint)],
    messageList(state === 'running' ? messages : messages.filter(({ severity }) => severity === 'warning')),
  );
}
