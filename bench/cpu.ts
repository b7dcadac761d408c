/** CPU time, which unlike the time on the clock holds on a machine with other work or more cores. */
import { readFileSync } from 'node:fs';
import { sum } from '../src/model/quantities.js';
import type { Server } from '../test/support/index.js';

const TICKS_PER_SECOND = 100;

/** Of all the child processes that have ended, with their threads and children. 0 where there is no /proc. */
export function cpuSecondsOfChildren(): number {
  try {
    const [user, system] = readFileSync('/proc/self/stat', 'utf8').split(') ').at(-1)!.split(' ').slice(13, 15);
    return (Number(user) + Number(system)) / TICKS_PER_SECOND;
  } catch {
    return 0;
  }
}

export async function cpuSecondsOfServers(servers: readonly Server[]): Promise<number> {
  const texts = await Promise.all(servers.map((server) => server.client().info('cpu')));
  return sum([...texts.join('\n').matchAll(/^used_cpu_(?:sys|user):(.+)$/gm)].map(([, seconds]) => Number(seconds)));
}
