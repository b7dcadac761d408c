#!/usr/bin/env node
// An old Node must get as far as the version check, so: no static import, no top-level await, no syntax after 2019.

async function run(): Promise<void> {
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

  const { main } = await import('../src/commands/main.js');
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
  if (!process.exitCode) process.exitCode = exitCode;
}

const [major = 0, minor = 0] = process.versions.node.split('.').map(Number);
// SLOTSMGRT batching needs zlib.crc32, which Node 21 and the first releases of 22 lack.
if (major > 22 || (major === 22 && minor >= 2) || (major === 20 && minor >= 15)) {
  void run();
} else {
  process.stderr.write(`error: codis-admin needs Node 20.15+ or 22.2+, but this is Node ${process.versions.node}\n`);
  process.exitCode = 1;
}
