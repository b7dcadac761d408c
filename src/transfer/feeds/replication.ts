/** The write feed that reads a master's replication stream. */
import { CodisError, failed } from '../../model/errors.js';
import { readCommandTable } from '../../remote/command-table.js';
import { asList } from '../../remote/redis.js';
import type { RedisConnection } from '../../remote/redis.js';
import { readInfo } from '../../remote/server-info.js';
import { createBacklog, hasBacklog } from './backlog.js';
import type { FeedContext } from './backlog.js';
import type { FeedListener, WriteFeed } from './feed.js';
import { commandReporter } from './replicated-commands.js';
import { ReplicationStream } from './replication-stream.js';
import { effectsLeftOn, endScriptEffects, replicatesScriptText, setScriptEffects } from './script-effects.js';

export { hasBacklog };

/** Fails with `feed-refused` where the server forbids it. Its memory is bounded by the longest single command. */
export async function startReplicationFeed(
  context: FeedContext,
  address: string,
  listener: FeedListener,
): Promise<WriteFeed> {
  const { remotes } = context;
  return remotes.withConnection(address, async (control) => {
    const [info, table] = await Promise.all([readInfo(control), readCommandTable(control)]);
    if (!info.isMaster) throw failed('not-a-master', `server ${address} is a replica`, { hint: 'codis-admin check' });
    if (!hasBacklog(info)) await createBacklog(context, control);
    if (info.fields.has('min_slaves_good_slaves')) {
      context.report.warn(`while its writes are followed, server ${address} counts one more for min-slaves-to-write`);
    }

    const needsScriptEffects = replicatesScriptText(info);
    let restoring: Promise<void> | undefined;
    const restoreScripts = async (): Promise<void> => {
      if (!needsScriptEffects) return;
      await (restoring ??= endScriptEffects(remotes, address).catch(() => context.report.warn(effectsLeftOn(address))));
    };
    try {
      const parse = await commandParser(address, commandReporter(address, table, listener));
      // Before the stream begins, so that no script's text is in it.
      if (needsScriptEffects) await setScriptEffects(control, true);
      const stream = await ReplicationStream.open(remotes, await readInfo(control), parse);
      void stream.ended.then(restoreScripts);
      const close = (): Promise<void> => {
        stream.close();
        return restoreScripts();
      };
      return { kind: 'replication', barrier: () => stream.catchUp(), close };
    } catch (error) {
      await restoreScripts();
      throw error;
    }
  });
}

export async function whyNoReplicationFeed(connection: RedisConnection): Promise<string | undefined> {
  const needed = ['PSYNC', 'REPLCONF'];
  const found = asList(await connection.call(['COMMAND', 'INFO', ...needed]));
  const missing = needed.filter((_, index) => found[index] === null);
  return missing.length === 0 ? undefined : `server ${connection.address} lacks ${missing.join(', ')}`;
}

async function commandParser(address: string, onCommand: (words: Buffer[]) => void): Promise<(bytes: Buffer) => void> {
  const { replyReader } = await import('../../remote/resp.js');
  const malformed = (): never => {
    throw failed('feed-broken', `server ${address} sent a malformed replication stream`, { hint: 'codis-admin check' });
  };
  const read = replyReader((words) => (Array.isArray(words) ? onCommand(words as Buffer[]) : malformed()));
  return (bytes) => {
    try {
      read(bytes);
    } catch (error) {
      if (error instanceof CodisError) throw error;
      malformed();
    }
  };
}
