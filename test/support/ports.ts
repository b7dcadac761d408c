import { randomInt } from 'node:crypto';
import { createSocket } from 'node:dgram';
import { once } from 'node:events';
import { existsSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:net';
import { join } from 'node:path';

export const HOST = '127.0.0.1';

/**
 * A loopback port that stays ours until this process ends, even while nothing listens on it. It lies below the range
 * of outgoing connections, and holding the UDP port of the same number keeps other test runs off it.
 */
export async function reservePort(): Promise<number> {
  for (;;) {
    const port = randomInt(20_000, 32_000);
    const claim = createSocket('udp4').unref();
    try {
      await once(claim.bind(port, HOST), 'listening');
      const probe = createServer();
      await once(probe.listen(port, HOST), 'listening');
      await once(probe.close(), 'close');
      if (isFirstUse(port)) return port;
      claim.close();
    } catch (error) {
      claim.close();
      if ((error as NodeJS.ErrnoException).code !== 'EADDRINUSE') throw error;
    }
  }
}

/** Products outlive their test files in the shared ZooKeeper, and `server add` refuses an address that one lists. */
function isFirstUse(port: number): boolean {
  if (process.env.TEST_USED_PORTS === undefined) return true;
  const marker = join(process.env.TEST_USED_PORTS, String(port));
  if (existsSync(marker)) return false;
  writeFileSync(marker, '');
  return true;
}

/** An address that refuses connections. */
export async function deadAddress(): Promise<string> {
  return `${HOST}:${await reservePort()}`;
}

export function portOf(address: string): number {
  return Number(address.split(':').at(-1));
}
