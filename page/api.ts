const TIMEOUT_MS = 4000;

/** `serve` answered, but not with what was asked for. */
export class HttpError extends Error {}

/** Rejects unless `serve` answers in time. Paths are relative, so the page works behind a prefix. */
export async function fetchJson<Body>(path: string): Promise<{ body: Body; headers: Headers }> {
  const response = await fetch(`api/page/${path}`, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!response.ok) throw new HttpError(`status ${response.status}`);
  return { body: (await response.json()) as Body, headers: response.headers };
}
