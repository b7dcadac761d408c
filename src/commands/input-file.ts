import { createReadStream } from 'node:fs';
import { addAbortSignal } from 'node:stream';
import type { Readable } from 'node:stream';
import { getSystemErrorMap } from 'node:util';
import { messageOf, usage } from '../model/errors.js';
import { formatBytes } from '../model/quantities.js';
import { throwIfStopped } from '../model/stop.js';
import type { Io } from '../terminal/terminal.js';

const MAX_TOML_BYTES = 1024 ** 2;

/** Comments may be in any encoding, as for Codis. Bytes that are not UTF-8 become U+FFFD, which no value may hold. */
export async function readTomlFile(path: string, io?: Io, maxBytes = MAX_TOML_BYTES): Promise<string> {
  return new TextDecoder().decode(await readInputBytes(path, io, maxBytes));
}

/** Strict UTF-8, for a file whose content gets stored. Where `io` is given, `-` is stdin. */
export async function readInputFile(path: string, io?: Io, maxBytes = MAX_TOML_BYTES): Promise<string> {
  const bytes = await readInputBytes(path, io, maxBytes);
  try {
    return new TextDecoder('utf-8', { fatal: true }).decode(bytes);
  } catch {
    throw usage('bad-file', `${io ? inputName(path) : path} is not UTF-8 text`, { hint: 'save it as UTF-8' });
  }
}

export async function readInputBytes(path: string, io: Io | undefined, maxBytes: number): Promise<Buffer> {
  const name = io ? inputName(path) : path;
  const chunks: Buffer[] = [];
  let size = 0;
  try {
    // Counted as it is read, since a pipe has no size to ask for.
    const source = io && path === '-' ? (io.stdin as Readable) : createReadStream(path);
    for await (const chunk of (io ? addAbortSignal(io.signal, source) : source) as AsyncIterable<Buffer | string>) {
      chunks.push(Buffer.from(chunk));
      size += Buffer.byteLength(chunk);
      if (size > maxBytes) break;
    }
  } catch (error) {
    if (io) throwIfStopped(io.signal);
    const cause = getSystemErrorMap().get((error as NodeJS.ErrnoException).errno ?? 0)?.[1] ?? messageOf(error);
    throw usage('bad-file', `cannot read ${name}: ${cause}`);
  }
  if (size > maxBytes) throw usage('too-large', `${name} is larger than the limit of ${formatBytes(maxBytes)}`);
  return Buffer.concat(chunks);
}

/** What to call an input in a message. */
export function inputName(path: string): string {
  return path === '-' ? 'stdin' : path;
}
