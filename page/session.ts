/** The requests that need the token. The browser keeps only the session key that the token buys, and only in this tab. */
import type { ActionError } from '../src/model/page-actions.js';

const TIMEOUT_MS = 10_000;
/** Several products may be served under one origin. */
const STORAGE_NAME = `codis-admin session ${location.pathname}`;

export type Answer<Body> = { readonly body: Body; readonly error?: undefined } | { readonly error: ActionError };

interface Call {
  readonly method: 'GET' | 'POST' | 'DELETE';
  readonly body?: object;
  /** In place of the usual deadline. */
  readonly signal?: AbortSignal;
}

class Session {
  onChange = (): void => undefined;
  private key = withStorage((storage) => storage.getItem(STORAGE_NAME)) ?? null;

  get isOpen(): boolean {
    return this.key !== null;
  }

  async open(token: string): Promise<ActionError | undefined> {
    const answer = await this.ask<{ session: string }>('session', { method: 'POST', body: { token } });
    if (answer.error === undefined) this.keep(answer.body.session);
    return answer.error;
  }

  close(): void {
    void this.ask('session', { method: 'DELETE' });
    this.forget();
  }

  forget(): void {
    if (this.isOpen) this.keep(null);
  }

  /** Never rejects. */
  async ask<Body>(path: string, { method, body, signal }: Call = { method: 'GET' }): Promise<Answer<Body>> {
    const { key } = this;
    try {
      const response = await fetch(`api/page/${path}`, {
        method,
        headers: { 'Content-Type': 'application/json', ...(key !== null && { 'Codis-Session': key }) },
        body: JSON.stringify(body),
        signal: signal ?? AbortSignal.timeout(TIMEOUT_MS),
        redirect: 'error',
        // Under the page's own policy, some browsers give their origin as "null", which serve refuses.
        referrerPolicy: 'same-origin',
      });
      const isJson = response.headers.get('Content-Type')?.startsWith('application/json');
      if (!isJson) return failure(`the request was refused with status ${response.status}`);
      if (response.ok) return { body: (await response.json()) as Body };
      const { error } = (await response.json()) as { error: ActionError };
      if (error.code === 'signed-out' && key === this.key) this.forget();
      return { error };
    } catch {
      return failure('codis-admin serve did not answer');
    }
  }

  private keep(key: string | null): void {
    this.key = key;
    withStorage((storage) => (key === null ? storage.removeItem(STORAGE_NAME) : storage.setItem(STORAGE_NAME, key)));
    this.onChange();
  }
}

export const session = new Session();

function failure(message: string): { error: ActionError } {
  return { error: { code: 'no-answer', message, hint: [] } };
}

/** A browser that blocks storage throws. The session then lasts until the page is loaded again. */
function withStorage<Result>(use: (storage: Storage) => Result): Result | undefined {
  try {
    return use(sessionStorage);
  } catch {
    return undefined;
  }
}
