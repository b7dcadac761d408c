/** A connection for writing in bulk: one buffer, one promise and one deadline for thousands of commands. */
import { connect } from 'node:net';
import type { Socket } from 'node:net';
import { connect as connectSecurely } from 'node:tls';
import Parser from 'redis-parser';
import { parseAddress } from '../../model/address.js';
import { failed } from '../../model/errors.js';
import type { CodisError } from '../../model/errors.js';
import { formatDuration } from '../../model/quantities.js';
import { socketCause } from '../../remote/http.js';
import type { Argument, RedisOptions, Reply } from '../../remote/redis.js';

export type Command = readonly Argument[];
/** An error reply is a value, since the other commands of its batch have run. */
export type Answer = Reply | Error;

interface Batch {
  readonly size: number;
  readonly answers: Answer[];
  readonly deadline: NodeJS.Timeout;
  resolve(answers: Answer[]): void;
  reject(error: CodisError): void;
}

/** Room for a marker, a length and two line ends. */
const FRAME_BYTES = 16;
/** Up to here, a loop copies faster than a call into the runtime. */
const SHORT_BYTES = 32;

/** It never reconnects. When it fails, with `server-unreachable`, any command that was sent may still run. */
export class Pipeline {
  private readonly socket: Socket;
  private readonly batches: Batch[] = [];
  private failure: CodisError | undefined;

  constructor(
    readonly address: string,
    private readonly options: Pick<RedisOptions, 'timeoutMs' | 'tls'>,
  ) {
    const peer = parseAddress(address);
    this.socket = options.tls ? connectSecurely({ ...peer, ...options.tls }) : connect(peer);
    const parser = new Parser({
      returnBuffers: true,
      returnReply: (reply: Reply) => this.receive(reply),
      returnError: (error: Error) => this.receive(error),
      returnFatalError: () => this.end('it does not answer like a Redis server'),
    });
    this.socket
      .setNoDelay()
      .on('data', (chunk: Buffer) => parser.execute(chunk))
      .on('error', (error) => this.end(socketCause(error)))
      .on('close', () => this.end('the connection was closed'));
  }

  /** Strings among the arguments must be ASCII. */
  send(commands: readonly Command[], timeoutMs = this.options.timeoutMs): Promise<Answer[]> {
    if (this.failure !== undefined) return Promise.reject(this.failure);
    if (commands.length === 0) return Promise.resolve([]);
    return new Promise((resolve, reject) => {
      const deadline = setTimeout(() => this.end(`no answer in ${formatDuration(timeoutMs)}`), timeoutMs);
      this.batches.push({ size: commands.length, answers: [], deadline, resolve, reject });
      this.socket.write(encode(commands));
    });
  }

  close(): void {
    this.end('the connection was closed');
  }

  private receive(answer: Answer): void {
    const [batch] = this.batches;
    if (batch === undefined) return this.end(answer instanceof Error ? answer.message : 'it answered unasked');
    if (batch.answers.push(answer) < batch.size) return;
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
  const bytes = Buffer.allocUnsafe(room);
  let at = 0;
  for (const command of commands) {
    at = writeHeader(bytes, at, '*', command.length);
    for (const argument of command) {
      const value = typeof argument === 'number' ? String(argument) : argument;
      at = writeHeader(bytes, at, '$', value.length);
      if (typeof value === 'string') at = writeAscii(bytes, at, value);
      else if (value.length > SHORT_BYTES) at += value.copy(bytes, at);
      else for (let index = 0; index < value.length; index++) bytes[at++] = value[index] ?? 0;
      at = writeAscii(bytes, at, '\r\n');
    }
  }
  return bytes.subarray(0, at);
}

function writeHeader(bytes: Buffer, at: number, marker: '*' | '$', length: number): number {
  bytes[at] = marker.charCodeAt(0);
  return writeAscii(bytes, writeAscii(bytes, at + 1, String(length)), '\r\n');
}

function writeAscii(bytes: Buffer, at: number, text: string): number {
  for (let index = 0; index < text.length; index++) bytes[at + index] = text.charCodeAt(index);
  return at + text.length;
}
