/** The recordings of release 1.0. With RECORD_RELEASE set to a built checkout of it, the tests make them first. */
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { type CliArgs, type CliResult, cleanEnv, projectRoot } from '../support/index.js';
import { parseIfJson } from '../support/wire.js';

export const release = process.env.RECORD_RELEASE;

const FOLDER = join(projectRoot, 'test/recordings/release-1.0');

export function spawnRelease(args: CliArgs, env: Record<string, string>) {
  const child = spawn(process.execPath, [join(release!, 'dist/bin/codis-admin.js'), ...args.map(String)], {
    env: cleanEnv(env),
    stdio: ['ignore', 'pipe', 'pipe'],
  });
  const done = Promise.all([text(child.stdout), text(child.stderr), once(child, 'close')]).then(
    ([stdout, stderr, [code]]): CliResult => ({ code, stdout, stderr, json: parseIfJson(stdout) }),
  );
  return { child, done };
}

/** Gives the recording's path. */
export async function recorded(name: string, record: () => Promise<string>): Promise<string> {
  const path = join(FOLDER, name);
  if (release === undefined) return path;
  mkdirSync(FOLDER, { recursive: true });
  writeFileSync(path, await record());
  return path;
}

export async function recordedJson<T>(name: string, record: () => Promise<T>): Promise<T> {
  const path = await recorded(name, async () => `${JSON.stringify(await record(), null, 1)}\n`);
  return JSON.parse(readFileSync(path, 'utf8'));
}
