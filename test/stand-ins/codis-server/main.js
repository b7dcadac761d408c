/**
 * Stands in for codis-server: `main.js CONFIG [OPTION...]`. A real Redis holds the data, on the same port of another
 * loopback address. This process adds the slot commands, and passes the rest on.
 */
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { connect, createServer } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { serveClient } from './client.js';
import { KEYSPACE_OPTIONS, Keyspace, OWN_USER } from './keyspace.js';
import { slotCommands } from './slot-commands.js';

const BACKEND_HOST = '127.0.0.99';

const args = process.argv.slice(2);
const config = readFileSync(args[0], 'utf8');
const port = Number(/^port (\d+)/m.exec(config)[1]);
const backendAddress = `${BACKEND_HOST}:${port}`;

async function backendListens() {
  const probe = connect(port, BACKEND_HOST);
  const listens = await once(probe, 'connect').then(Boolean, () => false);
  probe.destroy();
  return listens;
}

// After a crash, the last run's Redis may take a moment longer to die.
while (await backendListens()) await sleep(10);
// Redis 3.2 always allows DEBUG.
const options = ['--bind', BACKEND_HOST, '--enable-debug-command', 'yes'];
// CONFIG REWRITE stores these, and Redis refuses a user that is declared twice.
if (!config.includes(`user ${OWN_USER} `)) options.push(...KEYSPACE_OPTIONS);
const backend = spawn('redis-server', [...args, ...options], { stdio: 'inherit' });
backend.on('exit', (code) => process.exit(code ?? 1));
process.on('SIGTERM', () => backend.kill());
while (!(await backendListens())) await sleep(5);

const keyspace = new Keyspace(backendAddress);
const server = { backendAddress, keyspace, commands: slotCommands(keyspace) };
createServer({ noDelay: true, allowHalfOpen: true }, (socket) => serveClient(socket, server)).listen(port, '127.0.0.1');
