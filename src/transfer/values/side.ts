/** One of the two places whose values are compared: a database of a server, or of a cluster. It is only read. */
import { isReplyError } from '../../clients/redis.js';
import type { Argument, RedisConnection, Reply } from '../../clients/redis.js';
import { roomOf } from '../../clients/room.js';
import type { Room } from '../../clients/room.js';
import { failed, messageOf } from '../../model/errors.js';
import type { Call } from '../redis/member-reader.js';

export type ReadCommand = readonly Argument[];

export interface ValueSide {
  /** What errors call it. */
  readonly name: string;
  /** True for a single server, where one script can read any keys. */
  readonly isOneServer: boolean;
  /** Absent for a cluster. */
  readonly room?: Room;
  /** Pipelines the commands. An error reply is given as an `Error`. */
  send(commands: readonly ReadCommand[]): Promise<(Reply | Error)[]>;
}

/** It selects the database, so the connection must not be a shared one. */
export function serverSide(connection: RedisConnection, database: number): ValueSide {
  const answer = (command: ReadCommand): Promise<Reply | Error> =>
    connection.callIn(database, command).catch((error: unknown) => {
      if (isReplyError(error)) return new Error(messageOf((error as Error).cause));
      throw error;
    });
  return {
    name: `server ${connection.address}`,
    isOneServer: true,
    room: roomOf(connection),
    send: (commands) => Promise.all(commands.map(answer)),
  };
}

export function replyOf(side: ValueSide, [name]: ReadCommand, answer: Reply | Error | undefined): Reply {
  if (!(answer instanceof Error)) return answer ?? null;
  const cause = answer.message.replace(/,? with args beginning with.*/s, '');
  throw failed('redis-error', `${side.name} refused ${String(name)}: ${cause}`, { cause });
}

/** The calls of one turn of the event loop go out together, so that many keys share each round trip. */
export function batchedCall(side: ValueSide): Call {
  let batch: { commands: ReadCommand[]; answers: Promise<(Reply | Error)[]> } | undefined;
  return async (command) => {
    if (batch === undefined) {
      const commands: ReadCommand[] = [];
      const answers = new Promise((resolve) => setImmediate(resolve)).then(() => {
        batch = undefined;
        return side.send(commands);
      });
      batch = { commands, answers };
    }
    const index = batch.commands.push(command) - 1;
    return replyOf(side, command, (await batch.answers)[index]);
  };
}
