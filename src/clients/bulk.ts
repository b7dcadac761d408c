/** Commands in bulk: one buffer and one promise for thousands of them. `RedisConnection.callInBulk` sends them. */
import { FRAME_BYTES, Frames } from './frames.js';
import type { Argument, Reply } from './redis.js';
import { replyReader } from './resp.js';

export type Command = readonly Argument[];
/** An error reply is a value, since the other commands of its batch have run. */
export type Answer = Reply | Error;

export interface Exchange {
  readonly frames: Buffer;
  /** How many commands they are. */
  readonly size: number;
  /** The usual replies. To compare their bytes is many times cheaper than to parse them. */
  readonly expected?: Buffer;
}

interface Batch extends Omit<Exchange, 'frames'> {
  /** How much of `expected` has come. */
  matched: number;
  readonly answers: Answer[];
  resolve(answers: Answer[]): void;
}

/** Deals a connection's input out to the exchanges that wait for it. */
export class BulkReplies {
  private readonly batches: Batch[] = [];
  private readonly parse = replyReader((answer) => this.receive(answer));
  /** The parser may hold part of a reply, until no batch is left. */
  private isParsing = false;

  constructor(private readonly fail: (cause: string) => void) {}

  /** Gives no answers if they were byte for byte as expected, and may give them even so. */
  expect({ size, expected }: Exchange): Promise<Answer[]> {
    return new Promise((resolve) => this.batches.push({ size, expected, matched: 0, answers: [], resolve }));
  }

  read(received: Buffer): void {
    let chunk = received;
    for (let [batch] = this.batches; !this.isParsing && batch?.expected !== undefined; [batch] = this.batches) {
      const { expected, matched } = batch;
      const length = Math.min(chunk.length, expected.length - matched);
      if (chunk.compare(expected, matched, matched + length, 0, length) !== 0) {
        chunk = Buffer.concat([expected.subarray(0, matched), chunk]);
        break;
      }
      if ((batch.matched += length) === expected.length) this.finish(batch);
      if (length === chunk.length) return;
      chunk = chunk.subarray(length);
    }
    try {
      this.parse(chunk);
    } catch {
      this.fail('it does not answer like a Redis server');
    }
    this.isParsing = this.batches.length > 0;
  }

  private receive(answer: Answer): void {
    const [batch] = this.batches;
    if (batch === undefined) return this.fail(answer instanceof Error ? answer.message : 'it answered unasked');
    if (batch.answers.push(answer) === batch.size) this.finish(batch);
  }

  private finish(batch: Batch): void {
    this.batches.shift();
    batch.resolve(batch.answers);
  }
}

/** Strings among the arguments must be ASCII. */
export function exchangeOf(commands: readonly Command[]): Exchange {
  let room = 0;
  for (const command of commands) {
    room += FRAME_BYTES;
    for (const argument of command)
      room += FRAME_BYTES + (typeof argument === 'number' ? 2 * FRAME_BYTES : argument.length);
  }
  const frames = new Frames(room);
  for (const command of commands) {
    frames.command(command.length);
    for (const argument of command) {
      if (typeof argument === 'object') frames.word(argument);
      else frames.text(String(argument));
    }
  }
  return { frames: frames.bytes, size: commands.length };
}
