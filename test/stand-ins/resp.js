/**
 * The Redis protocol, as both stand-ins speak it. Bytes are held as Latin-1 strings, which keeps binary keys intact
 * and lets them be Map keys. A client library will not do: replies must pass on with their exact types.
 */
import { connect } from 'node:net';

export class Status {
  constructor(text) {
    this.text = text;
  }
}

/** An error reply. */
export class Failure {
  constructor(text) {
    this.text = text;
  }
}

/** A message that answers no request (protocol 3). */
class Push extends Array {}

export const OK = new Status('OK');
export const NULL_ARRAY = Symbol('null array');

export function encode(value) {
  if (typeof value === 'string') return `$${value.length}\r\n${value}\r\n`;
  if (Array.isArray(value)) return `*${value.length}\r\n${value.map(encode).join('')}`;
  if (value instanceof Status) return `+${value.text}\r\n`;
  if (value instanceof Failure) return `-${value.text}\r\n`;
  if (value === NULL_ARRAY) return '*-1\r\n';
  return value === null ? '$-1\r\n' : `:${value}\r\n`;
}

/** Returns a function to feed chunks to. It calls `onValue` for each whole value, or inline command. */
export function decoder(onValue) {
  let chunks = [];
  let buffered = 0;
  let needed = 0;
  const openArrays = [];

  function finish(value) {
    for (let open = openArrays.at(-1); open !== undefined; open = openArrays.at(-1)) {
      if (open.items.push(value) < open.length) return;
      value = openArrays.pop().items;
    }
    onValue(value);
  }

  function readLine(line) {
    const [type, rest] = [line[0], line.slice(1)];
    const length = Number(rest) * (type === '%' ? 2 : 1);
    if (type === '+') finish(new Status(rest));
    else if (type === '-') finish(new Failure(rest));
    else if (type === ':') finish(Number.isSafeInteger(length) ? length : BigInt(rest));
    else if (type === '_' || line === '$-1') finish(null);
    else if (line === '*-1') finish(NULL_ARRAY);
    else if (line === '*0') finish([]);
    else if ('*%>'.includes(type)) openArrays.push({ length, items: type === '>' ? new Push() : [] });
    else if (line.trim() !== '') finish(line.trim().split(/ +/));
  }

  return (chunk) => {
    chunks.push(chunk);
    buffered += chunk.length;
    if (buffered < needed) return;
    const data = chunks.length === 1 ? chunk : Buffer.concat(chunks);
    let at = 0;
    needed = 0;
    for (let end = data.indexOf(10, at); end >= 0; end = data.indexOf(10, at)) {
      const line = data.latin1Slice(at, Math.max(at, data[end - 1] === 13 ? end - 1 : end));
      if (line[0] === '$' && line !== '$-1') {
        const next = end + 1 + Number(line.slice(1)) + 2;
        if (next > data.length) {
          needed = next - at;
          break;
        }
        finish(data.latin1Slice(end + 1, next - 2));
        at = next;
      } else {
        if (line !== '') readLine(line);
        at = end + 1;
      }
    }
    chunks = at < data.length ? [data.subarray(at)] : [];
    buffered = data.length - at;
  };
}

/** Sends a value, in one packet with the others of this turn of the event loop. */
export function send(socket, value) {
  if (!socket.writable) return;
  if (socket.writableCorked === 0) {
    socket.cork();
    process.nextTick(() => socket.uncork());
  }
  socket.write(encode(value), 'latin1');
}

/** A pipelined connection to a server. */
export class Connection {
  #waiting = new Map();
  #sent = 0;
  #answered = 0;

  /** With `timeoutMs`, the connection closes when a reply is due and nothing arrives for that long. */
  constructor(address, { timeoutMs = 0, onPush = () => {} } = {}) {
    const [, host, port] = /^\[?(.*?)\]?:(\d+)$/.exec(address);
    this.socket = connect({ host, port: Number(port), noDelay: true, timeout: timeoutMs });
    this.socket.on(
      'data',
      decoder((value) => this.#receive(value, onPush)),
    );
    this.socket.on('timeout', () => this.#waiting.size > 0 && this.close(new Error('timeout')));
    this.socket.on('error', (error) => (this.error = error));
    this.socket.on('close', () => this.#waiting.forEach(({ reject }) => reject(this.error ?? new Error('EOF'))));
  }

  #receive(value, onPush) {
    if (value instanceof Push || this.#waiting.size === 0) return onPush(value);
    const { resolve, convert } = this.#waiting.get(this.#answered);
    this.#waiting.delete(this.#answered++);
    resolve(convert(value));
  }

  get closed() {
    return !this.socket.writable;
  }

  /** Resolves with the reply, even a `Failure`. `convert` runs on it before any later message is read. */
  call(command, convert = (reply) => reply) {
    if (this.closed) return Promise.reject(this.error ?? new Error('EOF'));
    send(this.socket, command.map(String));
    return new Promise((resolve, reject) => this.#waiting.set(this.#sent++, { resolve, reject, convert }));
  }

  close(error) {
    this.socket.destroy(error);
  }
}
