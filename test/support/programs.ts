/** Where the programs that tests run are. */
import { existsSync } from 'node:fs';
import { delimiter, dirname, join, resolve } from 'node:path';

function findProjectRoot(directory: string): string {
  return existsSync(join(directory, 'package.json')) ? directory : findProjectRoot(dirname(directory));
}

export const projectRoot = findProjectRoot(import.meta.dirname);

export function findOnPath(name: string): string | undefined {
  return (process.env.PATH ?? '')
    .split(delimiter)
    .map((directory) => join(directory, name))
    .find((path) => existsSync(path));
}

const codisBin = process.env.CODIS_BIN ?? '';

/** Whether CODIS_BIN names real Codis binaries. Without them, the stand-ins run. */
export const hasRealCodis = codisBin !== '';

export const valkeyServer = process.env.VALKEY_SERVER || findOnPath('valkey-server');
export const hasValkey = valkeyServer !== undefined;

export const redis8Server = process.env.REDIS8_SERVER || undefined;
export const hasRedis8 = redis8Server !== undefined;

/** The command that runs a Codis program, or its stand-in. */
export function codisCommand(name: 'codis-server' | 'codis-proxy' | 'codis-dashboard' | 'codis-admin'): string[] {
  if (hasRealCodis) return [resolve(codisBin, name)];
  const standIn = join(projectRoot, 'test/stand-ins', name, 'main.js');
  if (!existsSync(standIn)) throw new Error(`${name} has no stand-in: set CODIS_BIN, or skip unless hasRealCodis`);
  return [process.execPath, standIn];
}
