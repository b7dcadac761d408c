import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import type { Redis } from 'ioredis';
import { tempDir } from './cleanup.js';
import { type Daemon, startDaemon } from './daemon.js';
import { HOST, reservePort } from './ports.js';
import { codisCommand, redis8Server, valkeyServer } from './programs.js';
import { ask, connectRedis, sharedClients } from './wire.js';

export type ServerKind = 'codis' | 'redis' | 'redis8' | 'valkey';

export interface ServerOptions {
  /** Sets both `requirepass` and `masterauth`. */
  readonly password?: string;
  /** More options, such as `['--maxmemory', '10mb']`. */
  readonly args?: readonly string[];
  /** For a recording that names the server. Default: a free one. */
  readonly port?: number;
}

export interface RedisEndpoint {
  /** A shared connection to one database. Call it again after a restart; do not close it or change its state. */
  client(db?: number): Redis;
  /** A connection of your own, closed for you at the end. */
  connect(db?: number): Redis;
}

export interface Server extends Daemon, RedisEndpoint {
  /** Absent for a sentinel. */
  readonly kind?: ServerKind;
}

export function redisEndpoint(address: string, password?: string): RedisEndpoint {
  return { client: sharedClients(address, password), connect: (db) => connectRedis(address, { password, db }) };
}

async function launch(program: string[], settings: string[], options: ServerOptions): Promise<Server> {
  const { password, args = [], port = await reservePort() } = options;
  const dir = tempDir();
  // With a file, CONFIG REWRITE works as it does in production.
  const config = join(dir, 'server.conf');
  writeFileSync(config, [`bind ${HOST}`, `port ${port}`, ...settings, ''].join('\n'));
  const daemon = await startDaemon({
    command: [...program, config, ...args],
    port,
    dir,
    isReady: async () => !(await ask(port, 'PING\r\n')).startsWith('-LOADING'),
  });
  return Object.assign(daemon, redisEndpoint(daemon.address, password));
}

/** It saves nothing by itself, so a restart empties it. */
export async function startServer(kind: ServerKind, options: ServerOptions = {}): Promise<Server> {
  const program = kind === 'codis' ? codisCommand('codis-server') : [stockProgram(kind)];
  const password = JSON.stringify(options.password ?? '');
  const login = options.password ? [`requirepass ${password}`, `masterauth ${password}`] : [];
  return Object.assign(await launch(program, ['save ""', 'repl-diskless-sync-delay 0', ...login], options), { kind });
}

function stockProgram(kind: Exclude<ServerKind, 'codis'>): string {
  if (kind === 'redis') return 'redis-server';
  if (kind === 'redis8') {
    if (redis8Server === undefined) throw new Error('Redis 8 is missing: set REDIS8_SERVER, or skip unless hasRedis8');
    return redis8Server;
  }
  if (valkeyServer === undefined) throw new Error('Valkey is missing: set VALKEY_SERVER, or skip unless hasValkey');
  return valkeyServer;
}

export const startRedis = (options?: ServerOptions): Promise<Server> => startServer('redis', options);
export const startValkey = (options?: ServerOptions): Promise<Server> => startServer('valkey', options);
export const startCodisServer = (options?: ServerOptions): Promise<Server> => startServer('codis', options);

/** A stock Redis Sentinel that monitors nothing yet. */
export function startSentinel({ password, args = [] }: ServerOptions = {}): Promise<Server> {
  const login = password ? [`requirepass ${JSON.stringify(password)}`] : [];
  return launch(['redis-server'], login, { password, args: ['--sentinel', ...args] });
}
