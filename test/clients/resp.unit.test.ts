import { expect, it } from 'vitest';
import { replyReader } from '../../src/clients/resp.js';

function read(text: string, chunkBytes: number) {
  const [bytes, replies] = [Buffer.from(text, 'latin1'), [] as any[]];
  const write = replyReader((reply) => replies.push(reply));
  for (let at = 0; at < bytes.length; at += chunkBytes) write(bytes.subarray(at, at + chunkBytes));
  return replies;
}

it.for([1, 2, 3, 7, 1000])('reads every kind of reply from chunks of %i bytes', (chunkBytes) => {
  const text = '+OK\r\n:-2\r\n$-1\r\n*-1\r\n-BUSYKEY it exists\r\n*3\r\n$0\r\n\r\n$3\r\n\xff\r\n\r\n*0\r\n';
  expect(read(text, chunkBytes)).toEqual([
    Buffer.from('OK'),
    -2,
    null,
    null,
    expect.toSatisfy((error) => error instanceof Error && error.message === 'BUSYKEY it exists'),
    [Buffer.alloc(0), Buffer.from([255, 13, 10]), []],
  ]);
});

it('keeps no more memory for a large value than it has bytes', () => {
  const replies = read(`$100000\r\n${'v'.repeat(100_000)}\r\n`.repeat(20), 65_536);
  expect(replies.map((reply) => reply.buffer.byteLength)).toEqual(Array(20).fill(100_000));
});

it('throws on another protocol', () => {
  expect(() => read('HTTP/1.1 400 Bad Request\r\n', 1000)).toThrow();
});
