/** The page's one modal dialog, and the pieces of its forms. */
import type { ActionError } from '../src/model/page-actions.js';
import { byId, element, update } from './dom.js';
import type { Child } from './dom.js';
import { sentence } from './format.js';
import { advice, sign } from './parts.js';
import type { Tone } from './parts.js';

interface Step {
  readonly title: string;
  readonly body: Child;
  /** Takes the focus. Without one the title does, so that a stray Enter confirms nothing. */
  readonly focus?: HTMLElement;
  readonly back?: { readonly text: string; go(): void };
  /** `run` may return an error, which is shown above the buttons. */
  readonly submit?: { readonly text: string; readonly busyText: string; run(): Promise<ActionError | undefined> };
}

const dialog = byId<HTMLDialogElement>('dialog');
let opening = new AbortController();
dialog.addEventListener('close', () => void (dialog.open || opening.abort()));

/** The signal aborts when the dialog closes, so that a late answer does not open it again. */
export function openDialog(): AbortSignal {
  opening.abort();
  opening = new AbortController();
  dialog.replaceChildren();
  if (!dialog.open) dialog.showModal();
  return opening.signal;
}

export function closeDialog(): void {
  opening.abort();
  dialog.close();
}

export function showStep({ title, body, focus, back, submit }: Step): void {
  const heading = element('h2', { id: 'dialog-title', tabindex: -1 }, title);
  const failure = element('div', { role: 'alert' });
  const go = submit && element('button', { class: 'button primary' }, submit.text);
  const form = element(
    'form',
    {},
    heading,
    element('div', { class: 'dialog-body' }, body, failure),
    element(
      'div',
      { class: 'buttons' },
      back && plainButton(back.text, () => back.go()),
      plainButton(submit ? 'Cancel' : 'Close', closeDialog),
      go,
    ),
  );
  form.addEventListener('submit', (event) => {
    event.preventDefault();
    // Not `disabled`, which would drop the focus.
    if (!submit || !go || go.ariaDisabled === 'true') return;
    go.ariaDisabled = 'true';
    update(go, submit.busyText);
    update(failure);
    void submit.run().then((error) => {
      go.ariaDisabled = null;
      update(go, submit.text);
      update(failure, error && errorNotice(error));
      if (error) failure.scrollIntoView({ block: 'nearest' });
    });
  });
  dialog.replaceChildren(form);
  (focus ?? heading).focus();
}

export function plainButton(text: string, onClick: () => void): HTMLElement {
  const button = element('button', { type: 'button', class: 'button' }, text);
  button.addEventListener('click', onClick);
  return button;
}

export function labelled(label: string, control: HTMLElement, help?: string): HTMLElement {
  const helpId = `${control.id}-help`;
  if (help !== undefined) control.setAttribute('aria-describedby', helpId);
  return element(
    'div',
    { class: 'labelled' },
    element('label', { for: control.id }, label),
    control,
    help !== undefined && element('p', { id: helpId, class: 'quiet' }, help),
  );
}

export function notice(tone: Tone, ...children: Child[]): HTMLElement {
  return element('div', { class: `notice ${tone}` }, sign(tone), element('div', {}, children));
}

export function errorNotice({ message, hint }: ActionError): HTMLElement {
  return notice('bad', element('strong', {}, sentence(message)), advice(hint));
}
