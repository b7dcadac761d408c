/** Pipelines thousands of commands with one buffer and one promise. `RedisConnection.callInBulk` sends them. */
import { FRAME_BYTES, replyReader, RespWriter } from './resp.js';
import type { Argument, Reply } from './resp.js';

export type Command = readonly Argument[];
/** An error reply is a value, since the other commands of its request have run. */
export type BulkReply = Reply | Error;

export interface BulkRequest {
  readonly frames: Buffer;
  /** The number of commands in `frames`. */
  readonly size: number;
  /** The bytes of the replies if all commands succeed. Comparing bytes is many times cheaper than parsing them. */
  readonly expected?: Buffer;
}

interface PendingRequest extends Omit<BulkRequest, 'frames'> {
  /** How many bytes of `expected` have arrived. */
  matched: number;
  readonly replies: BulkReply[];
  resolve(replies: BulkReply[]): void;
}

/** Matches the replies on a connection to its pending requests, in order. */
export class BulkReader {
  private readonly pending: PendingRequest[] = [];
  private readonly parse = replyReader((reply) => this.receive(reply));
  /** Once used, the parser may hold part of a reply, so it gets all the input until no request is pending. */
  private isParsing = false;

  constructor(private readonly fail: (cause: string) => void) {}

  /** Resolves to the replies. It may resolve to an empty list if they were byte for byte as expected. */
  expect({ size, expected }: BulkRequest): Promise<BulkReply[]> {
    return new Promise((resolve) => this.pending.push({ size, expected, matched: 0, replies: [], resolve }));
  }

  read(received: Buffer): void {
    let chunk = received;
    for (let [request] = this.pending; !this.isParsing && request?.expected !== undefined; [request] = this.pending) {
      const { expected, matched } = request;
      const length = Math.min(chunk.length, expected.length - matched);
      if (chunk.compare(expected, matched, matched + length, 0, length) !== 0) {
        chunk = Buffer.concat([expected.subarray(0, matched), chunk]);
        break;
      }
      if ((request.matched += length) === expected.length) this.finish(request);
      if (length === chunk.length) return;
      chunk = chunk.subarray(length);
    }
    try {
      this.parse(chunk);
    } catch {
      this.fail('it does not answer like a Redis server');
    }
    this.isParsing = this.pending.length > 0;
  }

  private receive(reply: BulkReply): void {
    const [request] = this.pending;
    if (request === undefined) return this.fail(reply instanceof Error ? reply.message : 'it answered unasked');
    if (request.replies.push(reply) === request.size) this.finish(request);
  }

  private finish(request: PendingRequest): void {
    this.pending.shift();
    request.resolve(request.replies);
  }
}

/** Strings among the arguments must be ASCII. */
export function bulkRequestOf(commands: readonly Command[]): BulkRequest {
  let capacity = 0;
  for (const command of commands) {
    capacity += FRAME_BYTES;
    for (const argument of command)
      capacity += FRAME_BYTES + (typeof argument === 'number' ? 2 * FRAME_BYTES : argument.length);
  }
  const frames = new RespWriter(capacity);
  for (const command of commands) {
    frames.command(command.length);
    for (const argument of command) {
      if (typeof argument === 'object') frames.word(argument);
      else frames.text(String(argument));
    }
  }
  return { frames: frames.bytes, size: commands.length };
}
