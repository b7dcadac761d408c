/** The one classification of a server, for `status`, `server list` and `check`. */
import type { Answer, ServerFacts } from '../../model/observation.js';
import type { ServerCondition } from '../../model/status.js';

/** `master` is the master of the server's group, as the sentinels have it. */
export function conditionOf(server: Answer<ServerFacts> | undefined, address: string, master: string): ServerCondition {
  if (server?.state !== 'up') return server?.state ?? 'unreachable';
  const { upstream, loading } = server;
  if (address === master) return upstream !== undefined ? 'not-a-master' : loading ? 'loading' : 'ok';
  if (upstream === undefined) return 'detached';
  if (upstream.master !== master) return 'misdirected';
  if (loading || upstream.link === 'syncing') return 'syncing';
  return upstream.link === 'up' ? 'ok' : 'link-down';
}
