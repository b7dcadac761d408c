/** Replacing a master that is hung. Each proxy first waits out its requests to that master, and answers nothing meanwhile. */
import type { Context } from '../clients/context.js';
import { formatDuration } from '../model/quantities.js';

const NOTE_EVERY_MS = 5000;

/** Waits for proxies that are held up, for as long as they run, and says so. */
export function outwaitingProxies<T>(context: Context, master: string, work: () => Promise<T>): Promise<T> {
  return context.remotes.withProxyPatience((_, waitedMs) => noteWait(context, master, waitedMs), work);
}

/** The reporter drops a line that it has said, so the time is rounded. */
function noteWait({ report }: Context, master: string, waitedMs: number): void {
  const rounded = waitedMs - (waitedMs % NOTE_EVERY_MS);
  report.note(
    rounded > 0
      ? `still waiting for the proxies, after ${formatDuration(rounded)}`
      : `waiting for the proxies to give up their requests to ${master}, which takes their backend_recv_timeout ` +
          '(30s by default); killing that server ends the wait',
  );
}
