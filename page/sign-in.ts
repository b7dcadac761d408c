/** The button in the header, and the question for the token. */
import type { ActionError } from '../src/model/page-actions.js';
import { closeDialog, errorNotice, labelled, openDialog, showStep } from './dialog.js';
import { announce, byId, element, update } from './dom.js';
import { session } from './session.js';

const TITLE = 'Sign in';
const INSECURE: ActionError = {
  code: 'insecure-connection',
  message: 'the token is not sent over plain HTTP to another host',
  hint: [{ text: 'open the page by https, or through an SSH tunnel to localhost', isCommand: false, placeholders: [] }],
};

export function showSignIn(isOffered: boolean): void {
  const button = byId('sign-in');
  button.hidden = !isOffered;
  update(button, session.isOpen ? 'Sign out' : TITLE);
}

export function handleSignIn(): void {
  byId('sign-in').addEventListener('click', () => (session.isOpen ? session.close() : void askForToken()));
}

async function askForToken(): Promise<void> {
  const closed = openDialog();
  showStep({ title: TITLE, body: element('p', { class: 'quiet' }, 'Checking the connection…') });
  // Both ends are asked: a reverse proxy can hide from serve that the browser speaks plain HTTP.
  const refusal = (await session.ask('session')).error ?? (isSecureContext ? undefined : INSECURE);
  if (closed.aborted) return;
  if (refusal !== undefined) return showStep({ title: TITLE, body: errorNotice(refusal) });
  // It has no name, so that no browser can put it into a URL.
  const attributes = { id: 'token', class: 'field', type: 'password', required: '', autocomplete: 'current-password' };
  const input = element('input', attributes) as HTMLInputElement;
  async function run(): Promise<ActionError | undefined> {
    const error = await session.open(input.value);
    if (error !== undefined) {
      input.select();
      return error;
    }
    input.value = '';
    if (!closed.aborted) closeDialog();
    announce('Signed in.');
    return undefined;
  }
  showStep({
    title: TITLE,
    body: labelled('Token', input, 'It is in the file that serve was given as --token-file.'),
    focus: input,
    submit: { text: TITLE, busyText: 'Signing in…', run },
  });
}
