/** The steps of every action: its form, its dry run with the question, and its outcome. */
import type { ActionError, ActionName, FieldValues, Job, Preview } from '../src/model/page-actions.js';
import type { PageCluster } from '../src/model/page.js';
import { controlOf, FORMS } from './action-forms.js';
import type { ActionForm } from './action-forms.js';
import { closeDialog, errorNotice, labelled, notice, openDialog, showStep } from './dialog.js';
import { announce, byId, element, update } from './dom.js';
import type { Child } from './dom.js';
import { sentence } from './format.js';
import { jobView } from './jobs.js';
import type { Jobs } from './jobs.js';
import { messageList, previewView } from './preview.js';
import { session } from './session.js';

export class ActionDialog {
  constructor(
    private readonly jobs: Jobs,
    private readonly currentCluster: () => PageCluster | undefined,
  ) {}

  open(action: ActionName, values: FieldValues, onConfirmed?: () => void): void {
    const cluster = this.currentCluster();
    if (cluster === undefined) return;
    new Steps(action, FORMS[action](cluster, values), values, this.jobs, onConfirmed).begin();
  }
}

class Steps {
  private readonly closed = openDialog();
  /** Kept when the question is asked again. */
  private reason = '';

  constructor(
    private readonly action: ActionName,
    private readonly form: ActionForm,
    private values: FieldValues,
    private readonly jobs: Jobs,
    private readonly onConfirmed?: () => void,
  ) {}

  begin(): void {
    if (this.form.fields === undefined) void this.previewAtOnce();
    else this.showForm();
  }

  private get back(): { text: string; go(): void } | undefined {
    return this.form.fields && { text: 'Back', go: () => this.showForm() };
  }

  private showForm(): void {
    const { title, intro, fields = [] } = this.form;
    const controls = fields.map((field) => controlOf(field, this.values));
    const run = (): Promise<ActionError | undefined> => {
      for (const { name, input } of controls) this.values = { ...this.values, [name]: input.value };
      return this.preview();
    };
    const rows = controls.map(({ row }) => row);
    showStep({
      title,
      body: [intro && element('p', {}, intro), element('div', { class: 'fields' }, rows)],
      focus: (controls.find(({ input }) => input.required && input.value === '') ?? controls[0])?.input,
      submit: { text: 'Preview', busyText: 'Running the dry run…', run },
    });
  }

  private async previewAtOnce(why?: string): Promise<void> {
    const { title } = this.form;
    const banner = why !== undefined && notice('warn', element('strong', {}, sentence(why)));
    showStep({ title, body: [banner, element('p', { class: 'quiet', role: 'status' }, 'Running the dry run…')] });
    const error = await this.preview(banner);
    if (error !== undefined) showStep({ title, body: [banner, errorNotice(error)], back: this.back });
  }

  private async preview(banner?: Child): Promise<ActionError | undefined> {
    const body = { action: this.action, values: this.values };
    const answer = await session.ask<Preview>('previews', { method: 'POST', body, signal: this.closed });
    if (this.closed.aborted) return undefined;
    if (answer.error === undefined) this.ask(answer.body, banner);
    return answer.error;
  }

  private ask(preview: Preview, banner: Child): void {
    const { form, back } = this;
    if (preview.changes.length === 0) {
      const body = [banner, element('p', {}, preview.summary), messageList(preview.messages)];
      return showStep({ title: form.title, body, back });
    }
    const attributes = { id: 'reason', class: 'field', required: '', maxlength: 200, autocomplete: 'off' };
    const reason = element('input', attributes) as HTMLInputElement;
    reason.value = this.reason;
    reason.addEventListener('input', () => (this.reason = reason.value));
    showStep({
      title: form.title,
      body: [banner, previewView(preview), labelled('Reason', reason, 'It goes into the history.')],
      back,
      submit: { text: form.verb, busyText: 'Starting…', run: () => this.confirm(preview) },
    });
  }

  private async confirm({ id }: Preview): Promise<ActionError | undefined> {
    const answer = await session.ask<Job>('jobs', { method: 'POST', body: { preview: id, reason: this.reason } });
    if (this.closed.aborted) return undefined;
    if (answer.error === undefined) this.follow(answer.body);
    else if (answer.error.code === 'preview-expired')
      void this.previewAtOnce(`${answer.error.message}. This is a new one.`);
    else return answer.error;
    return undefined;
  }

  private follow(started: Job): void {
    const outcome = element('div', { role: 'status' }, jobView(started));
    showStep({ title: this.form.title, body: outcome });
    const tell = (job: Job | undefined): void => {
      if (job === undefined) return update(outcome, notice('unknown', 'The session has ended. See the history.'));
      if (job.state === 'stale')
        return void this.previewAtOnce(`${job.error?.message}. This is the dry run as it is now.`);
      if (job.state === 'running' || job.state === 'done') this.onConfirmed?.();
      update(outcome, jobView(job));
      if (job.state !== 'running' || !job.movesSlots || byId('move').hidden) return;
      closeDialog();
      byId('move').focus();
      announce('The move is under way. It goes on if you close this page.');
    };
    this.jobs.follow({ id: started.id, signal: this.closed, tell });
  }
}
