import { execFileSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { gunzipSync } from 'node:zlib';
import { startCluster, tempDir } from '../support/index.js';
import type { Cluster, ClusterOptions, Server } from '../support/index.js';

/** So that no test depends on the speed of the machine. */
export const PATIENT = ['--max-hold', '5s'];

export function newFile(): string {
  return join(tempDir(), 'backup.gz');
}

export function twoGroups(options: ClusterOptions = {}): Promise<Cluster> {
  return startCluster({ assign: { 1: '0-511', 2: '512-1023' }, ...options });
}

/** Loads a backup as someone without this tool would. */
export function pipeInto(server: Server, file: string): string {
  const input = gunzipSync(readFileSync(file));
  return execFileSync('redis-cli', ['-p', String(server.port), '--pipe'], { input, encoding: 'utf8' });
}
