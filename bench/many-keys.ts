/** Each contender lists or deletes all the keys of two freshly loaded codis-servers, and is then checked. */
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { closeSync, createReadStream, openSync } from 'node:fs';
import { join } from 'node:path';
import { sum } from '../src/model/quantities.js';
import { cleanEnv, CLI_PATH, type Cluster, startCluster, tempDir } from '../test/support/index.js';
import { type Measurement, readPeakMegabytes, timed } from './contenders.js';
import { coordinator } from './coordinator.js';
import { type Data, isMoving, load } from './data.js';

const PATTERN = 'key:*';
const NEWLINE = 10;

type CommandLines = (cluster: Cluster) => string[][];

const thisTool =
  (...args: string[]): CommandLines =>
  () => [[process.execPath, CLI_PATH, 'key', ...args, '--match', PATTERN]];

/** On each master in turn, with the port as `$0`. */
const script =
  (text: string): CommandLines =>
  ({ servers }) =>
    servers.map(({ port }) => ['sh', '-c', text, String(port)]);

/** Runs the commands one after another, with their output in a file. */
async function measure(data: Data, commands: CommandLines): Promise<Measurement & { lines: number; left: number }> {
  const cluster = await startCluster({ coordinator, assign: { 1: '0-511', 2: '512-1023' } });
  await load(cluster.servers[0]!, data, isMoving);
  await load(cluster.servers[1]!, data, (key) => !isMoving(key));
  const file = join(tempDir(), 'output');
  const output = openSync(file, 'w');
  let peakMegabytes = 0;
  const { seconds } = await timed(async () => {
    for (const [program = '', ...args] of commands(cluster)) {
      const child = spawn(program, args, { env: cleanEnv(cluster.env), stdio: ['ignore', output, 'ignore'] });
      const watch = (): number => (peakMegabytes = Math.max(peakMegabytes, readPeakMegabytes(child.pid ?? 0)));
      const watcher = program === process.execPath ? setInterval(watch, 100) : undefined;
      const [code] = await once(child, 'close').finally(() => clearInterval(watcher));
      if (code !== 0) throw new Error(`${args.join(' ')} exited with ${code}`);
    }
  });
  closeSync(output);
  let lines = 0;
  for await (const chunk of createReadStream(file)) for (const byte of chunk as Buffer) if (byte === NEWLINE) lines++;
  const left = sum(await Promise.all(cluster.servers.map((server) => server.client().dbsize())));
  return { seconds, peakMegabytes, lines, left };
}

const listing = (commands: CommandLines) => async (data: Data) => {
  const { lines, ...measurement } = await measure(data, commands);
  // SCAN may give a name twice.
  if (lines < data.keys) throw new Error(`${lines} of ${data.keys} keys were listed`);
  return measurement as Measurement;
};

const deleting = (commands: CommandLines) => async (data: Data) => {
  const { left, ...measurement } = await measure(data, commands);
  // Redis 3.2's SCAN skips a few keys as its table shrinks.
  if (left > (commands === DELETE ? 0 : data.keys / 100)) throw new Error(`${left} of ${data.keys} keys are left`);
  return measurement as Measurement;
};

const DELETE = thisTool('delete', '--yes');
const SCAN = `redis-cli -p $0 --scan --pattern '${PATTERN}'`;

export const listKeys = listing(thisTool('list'));
export const deleteKeys = deleting(DELETE);
export const redisCliScan = listing(script(SCAN));
export const redisCliDelete = deleting(script(`${SCAN} | xargs -r redis-cli -p $0 DEL`));
