/** The buttons that begin an action. They exist only while someone is signed in. */
import type { ActionName, FieldValues } from '../src/model/page-actions.js';
import { element } from './dom.js';
import { session } from './session.js';

/** `name` is for screen readers, where the text alone does not say what it acts on. */
export function actionButton(
  text: string,
  action: ActionName,
  values: FieldValues = {},
  name?: string,
): HTMLElement | false {
  // In attributes and not in a listener, since an update reuses an element for whatever comes to stand in its place.
  const data = { 'data-action': action, 'data-values': JSON.stringify(values) };
  return session.isOpen && element('button', { type: 'button', class: 'button', 'aria-label': name, ...data }, text);
}

export function buttonRow(buttons: readonly (HTMLElement | false)[]): HTMLElement | false {
  return buttons.some(Boolean) && element('div', { class: 'buttons' }, buttons);
}

export function handleActionButtons(begin: (action: ActionName, values: FieldValues) => void): void {
  document.addEventListener('click', ({ target }) => {
    const { action, values = '{}' } = target instanceof HTMLButtonElement ? target.dataset : {};
    if (action !== undefined) begin(action as ActionName, JSON.parse(values) as FieldValues);
  });
}
