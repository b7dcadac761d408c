import type { KeyWrite } from '../../src/transfer/feeds/feed.js';
import { Remotes } from '../../src/remote/remotes.js';
import { hasValkey, onCleanup, type ServerKind } from '../support/index.js';

export const KINDS: ServerKind[] = hasValkey ? ['codis', 'redis', 'valkey'] : ['codis', 'redis'];

export function feedContext(timeoutMs = 30_000) {
  const remotes = new Remotes({ auth: '' }, timeoutMs);
  onCleanup(() => remotes.close());
  const warnings: string[] = [];
  const ignore = () => {};
  const report = { warn: (text: string) => void warnings.push(text), note: ignore, detail: ignore, progress: ignore };
  return { remotes, report, warnings, signal: new AbortController().signal };
}

/** A listener that keeps what it is told, as text. */
export function recorder() {
  const heard = {
    writes: [] as { key: string; database?: number; members?: string[]; removedRange?: KeyWrite['removedRange'] }[],
    flushes: 0,
    keys: () => heard.writes.map(({ key }) => key),
    clear: () => Object.assign(heard, { writes: [], flushes: 0 }),
    written: ({ key, members, ...rest }: KeyWrite) =>
      void heard.writes.push({ key: key.toString('latin1'), members: members?.map(String), ...rest }),
    flushed: () => void heard.flushes++,
  };
  return heard;
}
