import { PassThrough } from 'node:stream';
import { expect, test } from 'vitest';
import { Meter } from '../../src/run/meter.js';
import { Terminal } from '../../src/terminal/terminal.js';

test('a terminal that reports no width gets its progress as plain lines', () => {
  const stream = Object.assign(new PassThrough(), { isTTY: true, columns: 0 });
  const io = { argv: [], env: {}, stdin: stream, stdout: stream, stderr: stream, signal: new AbortController().signal };
  const terminal = new Terminal(io, {});
  terminal.progress({ ...new Meter(terminal).progress, elapsedMs: 60_000 });
  expect(String(stream.read())).toBe('0%, moving, 0 keys\n');
});
