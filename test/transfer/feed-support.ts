import { WrittenMembers } from '../../src/transfer/big-keys/member-copier.js';
import type { KeyWrite } from '../../src/transfer/interfaces.js';
import { Remotes } from '../../src/clients/remotes.js';
import { type FeedOptions, ServerFeed } from '../../src/transfer/feeds/server-feed.js';
import { hasValkey, onCleanup, type Server, type ServerKind } from '../support/index.js';

export const KINDS: ServerKind[] = hasValkey ? ['codis', 'redis', 'valkey'] : ['codis', 'redis'];

export function feedContext(timeoutMs = 30_000) {
  const remotes = new Remotes({ auth: '' }, timeoutMs);
  onCleanup(() => remotes.close());
  const warnings: string[] = [];
  const ignore = () => {};
  const report = { warn: (text: string) => void warnings.push(text), note: ignore, detail: ignore, progress: ignore };
  return { remotes, report, warnings, signal: new AbortController().signal };
}

function membersOf(command: KeyWrite['command']) {
  const written = new WrittenMembers();
  if (command === undefined || !written.add(String(command[0]).toUpperCase(), command)) return {};
  return { members: written.take(Infinity, Infinity).map(String), removesRange: written.hasRemovedRanges };
}

/** A listener that keeps what it is told, as text. */
export function recorder() {
  const heard = {
    writes: [] as (Omit<KeyWrite, 'key' | 'command'> & {
      key: string;
      /** As the copy of a big key would read the command. Absent if anything may have changed. */
      members?: string[];
      removesRange?: boolean;
      command?: string;
    })[],
    crossings: [] as string[][],
    flushes: 0,
    keys: () => heard.writes.map(({ key }) => key),
    /** Each write's command, or else its key. */
    lines: () => heard.writes.map(({ key, command }) => command ?? key),
    clear: () => Object.assign(heard, { writes: [], crossings: [], flushes: 0 }),
    written: ({ key, command, ...rest }: KeyWrite) =>
      void heard.writes.push({
        key: key.toString('latin1'),
        ...membersOf(command),
        command: command?.join(' '),
        ...rest,
      }),
    flushed: () => void heard.flushes++,
    crossedSlots: (keys: Buffer[]) => void heard.crossings.push(keys.map(String)),
  };
  return heard;
}

/** Follows a server with the feed that has commands, unless the options say otherwise. */
export async function follow(address: string, options: FeedOptions = { wantsCommands: true }, context = feedContext()) {
  const heard = recorder();
  const feed = await ServerFeed.start(context, address, heard.written, { onCrossSlot: heard.crossedSlots, ...options });
  onCleanup(() => feed.close());
  return { context, heard, feed };
}

export async function stat(server: Server, name: string) {
  return Number(new RegExp(`^${name}:(\\d+)`, 'm').exec(await server.client().info())?.[1]);
}

export async function settingsOf(server: Server) {
  const patterns = ['notify-keyspace-events', 'repl-*', 'client-output-buffer-limit'];
  const replies = await Promise.all(patterns.map((pattern) => server.client().config('GET', pattern)));
  const words = (replies as string[][]).flat();
  return Object.fromEntries(words.flatMap((word, index) => (index % 2 === 0 ? [[word, words[index + 1]!]] : [])));
}
