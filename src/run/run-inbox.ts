/** The requests that other commands have left for one run. Each is obeyed once, and then answered. */
import { setTimeout } from 'node:timers/promises';
import { CodisError, messageOf } from '../model/errors.js';
import type { PostedRequest, RunAnswer } from '../model/run.js';
import type { Records } from '../zk-store/records.js';

const RETRY_MS = 200;
const LAST_ANSWERS_MS = 1000;

export class RunInbox {
  /** By request, the work of obeying and answering it. */
  private readonly taken = new Map<string, Promise<void>>();
  /** These are answered only when the run has ended. */
  private readonly stops: string[] = [];

  constructor(
    private readonly records: Records | undefined,
    private readonly run: { readonly id: string; readonly ending: AbortSignal },
    private readonly obey: (posted: PostedRequest) => Promise<unknown>,
  ) {}

  /** Whether the request is still there. Its author removes it on getting an answer, or on giving up. */
  has(request: string): boolean {
    return this.taken.has(request);
  }

  async takeNew(): Promise<void> {
    const requests = (await this.records?.readRequests())?.filter(({ run }) => run === this.run.id) ?? [];
    for (const id of this.taken.keys()) if (!requests.some((each) => each.id === id)) this.taken.delete(id);
    for (const posted of requests) {
      if (!this.taken.has(posted.id) && !this.run.ending.aborted) this.taken.set(posted.id, this.answer(posted));
    }
  }

  /** An answer that is ready goes out before the connection closes. One that never comes holds nothing up. */
  async close(): Promise<void> {
    await Promise.race([Promise.all(this.taken.values()), setTimeout(LAST_ANSWERS_MS, undefined, { ref: false })]);
    await Promise.allSettled(this.stops.map(async (id) => this.records?.answer(id, {})));
  }

  private async answer(posted: PostedRequest): Promise<void> {
    const answer: RunAnswer = await this.obey(posted).then((result) => ({ result }), toAnswer);
    if (posted.request.action === 'stop' && answer.error === undefined) return void this.stops.push(posted.id);
    while (this.has(posted.id)) {
      const sent = await this.records?.answer(posted.id, answer).catch(() => false);
      if (sent !== false || this.run.ending.aborted) return;
      await setTimeout(RETRY_MS);
    }
  }
}

function toAnswer(error: unknown): RunAnswer {
  if (!(error instanceof CodisError)) return { error: { kind: 'failed', code: 'internal', message: messageOf(error) } };
  const { kind, code, message, hint } = error;
  return { error: { kind, code, message, hint } };
}
