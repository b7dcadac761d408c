const TIMEOUT_MS = 4000;

/** Rejects unless `serve` answers in time. Paths are relative, so the page works behind a prefix. */
export async function ask<Body>(path: string): Promise<{ body: Body; headers: Headers }> {
  const response = await fetch(`api/page/${path}`, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!response.ok) throw new Error(`status ${response.status}`);
  return { body: (await response.json()) as Body, headers: response.headers };
}
