/** Predixy, a cluster-aware proxy. It is in no package registry, so its tests need it in CODIS_BIN. */
import { existsSync, writeFileSync } from 'node:fs';
import { join, resolve } from 'node:path';
import { type Daemon, hasRealCodis, reservePort, startDaemon, tempDir } from '../support/index.js';
import { ask } from '../support/wire.js';

const program = resolve(process.env.CODIS_BIN ?? '', 'predixy');

export const hasPredixy = hasRealCodis && existsSync(program);

export async function startPredixy(configFor: (address: string) => string): Promise<Daemon> {
  const [port, dir] = [await reservePort(), tempDir()];
  writeFileSync(join(dir, 'predixy.conf'), configFor(`127.0.0.1:${port}`));
  const isReady = async () => (await ask(port, 'PING\r\n')) !== '';
  return startDaemon({ command: [program, 'predixy.conf'], port, dir, isReady });
}
