/**
 * Reads the Redis protocol from a socket of our own. ioredis does not export its decoder, so package.json holds it to
 * one minor version. The redis-parser package would do, but for a pool of buffers that grows past 100 MB on large values.
 */
import { Decoder, RESP_TYPES } from 'ioredis/built/resp/decoder.js';
import type { Reply } from './redis.js';

const AS_BUFFERS = { [RESP_TYPES.BLOB_STRING]: Buffer, [RESP_TYPES.SIMPLE_STRING]: Buffer };

/** Gives the function that takes the bytes. It throws on any that are not of the protocol. */
export function replyReader(onReply: (reply: Reply | Error) => void): (bytes: Buffer) => void {
  const decoder = new Decoder({ onReply, onErrorReply: onReply, onPush: onReply, getTypeMapping: () => AS_BUFFERS });
  return (bytes) => decoder.write(bytes);
}
