/** A program for `server restart --exec`. The servers are the test's children, so it asks the test to do the work. */
import { once } from 'node:events';
import { writeFileSync } from 'node:fs';
import { type AddressInfo, createServer } from 'node:net';
import { join } from 'node:path';
import { onCleanup, tempDir } from './cleanup.js';
import { HOST } from './ports.js';
import type { Server } from './servers.js';

export interface RestartProgram {
  readonly path: string;
  /** The server of each run so far. */
  readonly calls: Server[];
  /** Gives the program's exit code. By default it restarts the server, which comes back empty. */
  act: (server: Server) => Promise<number | void>;
}

export async function startRestartProgram({ servers }: { servers: readonly Server[] }): Promise<RestartProgram> {
  // A shell would take this name apart.
  const path = join(tempDir(), 'restart it; $0.sh');
  const program: RestartProgram = { path, calls: [], act: (server) => server.restart() };
  const listener = createServer((socket) => {
    socket.on('error', () => {});
    socket.once('data', async (line) => {
      const server = servers.find(({ address }) => address === `${line}`.trim())!;
      program.calls.push(server);
      socket.end(`${(await program.act(server)) ?? 0}\n`);
    });
  });
  await once(listener.listen(0, HOST), 'listening');
  onCleanup(() => void listener.close());
  const script = [
    '#!/usr/bin/env bash',
    `exec 3<>/dev/tcp/${HOST}/${(listener.address() as AddressInfo).port}`,
    'echo "$CODIS_SERVER_HOST:$CODIS_SERVER_PORT" >&3',
    'read -r code <&3',
    'exit "$code"',
  ];
  writeFileSync(path, `${script.join('\n')}\n`, { mode: 0o755 });
  return program;
}
