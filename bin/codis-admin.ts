#!/usr/bin/env node
import { main } from '../src/commands/main.js';

const stop = new AbortController();

for (const [signal, exitCode] of [
  ['SIGINT', 130],
  ['SIGTERM', 143],
] as const) {
  // The first signal stops at the next point where no slot is locked; a second does not wait.
  process.on(signal, () => (stop.signal.aborted ? process.exit(exitCode) : stop.abort(signal)));
}

// A reader that has gone, as in `| head`, must not end a move half-way.
for (const stream of [process.stdout, process.stderr]) {
  stream.on('error', (error: NodeJS.ErrnoException) => {
    if (error.code !== 'EPIPE' && error.code !== 'EIO') process.exitCode = 1;
  });
}

const exitCode = await main({
  argv: process.argv.slice(2),
  env: process.env,
  get stdin() {
    return process.stdin;
  },
  stdout: process.stdout,
  stderr: process.stderr,
  signal: stop.signal,
});
process.exitCode ||= exitCode;
