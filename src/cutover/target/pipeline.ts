/** A connection for writing in bulk: one buffer, one promise and one deadline for thousands of commands. */
import { connect } from 'node:net';
import type { Socket } from 'node:net';
import { connect as connectSecurely } from 'node:tls';
import { parseAddress } from '../../model/address.js';
import { failed } from '../../model/errors.js';
import type { CodisError } from '../../model/errors.js';
import { formatDuration } from '../../model/quantities.js';
import { socketCause } from '../../remote/http.js';
import type { Argument, RedisOptions, Reply } from '../../remote/redis.js';
import { replyReader } from '../../remote/resp.js';
import { FRAME_BYTES, Frames } from './frames.js';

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
  readonly deadline: NodeJS.Timeout;
  resolve(answers: Answer[]): void;
  readonly reject: (error: CodisError) => void;
}

/** It never reconnects. When it fails, with `server-unreachable`, any command that was sent may still run. */
export class Pipeline {
  private readonly socket: Socket;
  private readonly batches: Batch[] = [];
  private readonly parse = replyReader((answer) => this.receive(answer));
  /** The parser may hold part of a reply, until no batch is left. */
  private isParsing = false;
  private failure: CodisError | undefined;

  constructor(
    readonly address: string,
    private readonly options: Pick<RedisOptions, 'timeoutMs' | 'tls'>,
  ) {
    const peer = parseAddress(address);
    this.socket = options.tls ? connectSecurely({ ...peer, ...options.tls }) : connect(peer);
    this.socket
      .setNoDelay()
      .on('data', (chunk: Buffer) => this.read(chunk))
      .on('error', (error) => this.end(socketCause(error)))
      .on('close', () => this.end('the connection was closed'));
  }

  /** Strings among the arguments must be ASCII. */
  send(commands: readonly Command[], timeoutMs = this.options.timeoutMs): Promise<Answer[]> {
    if (commands.length === 0 && this.failure === undefined) return Promise.resolve([]);
    return this.exchange({ frames: encode(commands), size: commands.length }, timeoutMs);
  }

  /** Gives no answers if they were byte for byte as expected, and may give them even so. */
  exchange({ frames, size, expected }: Exchange, timeoutMs = this.options.timeoutMs): Promise<Answer[]> {
    if (this.failure !== undefined) return Promise.reject(this.failure);
    return new Promise((resolve, reject) => {
      const deadline = setTimeout(() => this.end(`no answer in ${formatDuration(timeoutMs)}`), timeoutMs);
      this.batches.push({ size, expected, matched: 0, answers: [], deadline, resolve, reject });
      this.socket.write(frames);
    });
  }

  close(): void {
    this.end('the connection was closed');
  }

  private read(received: Buffer): void {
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
      this.end('it does not answer like a Redis server');
    }
    this.isParsing = this.batches.length > 0;
  }

  private receive(answer: Answer): void {
    const [batch] = this.batches;
    if (batch === undefined) return this.end(answer instanceof Error ? answer.message : 'it answered unasked');
    if (batch.answers.push(answer) === batch.size) this.finish(batch);
  }

  private finish(batch: Batch): void {
    clearTimeout(batch.deadline);
    this.batches.shift();
    // Time spent behind an earlier batch is not the server's silence.
    for (const later of this.batches) later.deadline.refresh();
    batch.resolve(batch.answers);
  }

  private end(cause: string): void {
    this.failure ??= failed('server-unreachable', `server ${this.address} is unreachable: ${cause}`);
    this.socket.destroy();
    for (const { deadline, reject } of this.batches.splice(0)) {
      clearTimeout(deadline);
      reject(this.failure);
    }
  }
}

function encode(commands: readonly Command[]): Buffer {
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
  return frames.bytes;
}
