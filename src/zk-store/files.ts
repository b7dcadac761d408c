/** The calls on files that the filesystem coordinator makes. */
import { randomUUID } from 'node:crypto';
import * as fs from 'node:fs';
import { dirname, join } from 'node:path';
import { promisify } from 'node:util';
import pLimit from 'p-limit';
import { allEnded } from '../model/stop.js';
import type { StoredNode } from './client.js';

/** Syncs that run together share a commit of the disk's journal. */
const SYNCS_AT_ONCE = 16;
const fsync = promisify(fs.fsync);

/**
 * Writes each content to a new file in `directory`, and lends `use` their names. They are on the disk by then: a file
 * that is renamed into place before it is synced can be empty after a power cut.
 */
export async function withDrafts<T>(
  directory: string,
  contents: readonly Buffer[],
  use: (drafts: string[]) => T,
  prefix = '',
): Promise<T> {
  const drafts = contents.map((data) => ({ file: join(directory, prefix + randomUUID()), data }));
  const limit = pLimit(SYNCS_AT_ONCE);
  try {
    makeDirectory(directory);
    await allEnded(drafts.map(({ file, data }) => limit(writeSynced, file, data)));
    return use(drafts.map(({ file }) => file));
  } finally {
    for (const { file } of drafts) fs.rmSync(file, { force: true });
  }
}

async function writeSynced(file: string, data: Buffer): Promise<void> {
  const descriptor = fs.openSync(file, 'wx');
  try {
    fs.writeFileSync(descriptor, data);
    await fsync(descriptor);
  } finally {
    fs.closeSync(descriptor);
  }
}

/** Creates a directory and its parents, so that they survive a power cut. */
export function makeDirectory(directory: string): void {
  const first = fs.mkdirSync(directory, { recursive: true });
  for (let made = directory; first !== undefined && made.length >= first.length; made = dirname(made)) {
    syncDirectory(dirname(made));
  }
}

/** A new, renamed or deleted name is on the disk only once its directory is synced. */
export function syncDirectory(directory: string): void {
  let descriptor: number | undefined;
  try {
    descriptor = fs.openSync(directory, 'r');
    fs.fsyncSync(descriptor);
  } catch (error) {
    // It is gone, or is on a filesystem that syncs no directories.
    if (!hasErrno(error, 'ENOENT', 'EINVAL', 'ENOTSUP', 'EISDIR', 'EPERM')) throw error;
  } finally {
    if (descriptor !== undefined) fs.closeSync(descriptor);
  }
}

export function list(file: string): string[] | undefined {
  try {
    return fs.readdirSync(file);
  } catch (error) {
    if (hasErrno(error, 'ENOENT')) return undefined;
    if (hasErrno(error, 'ENOTDIR') && fs.existsSync(file)) return [];
    throw error;
  }
}

export function read(file: string): StoredNode | undefined {
  try {
    return { data: fs.readFileSync(file), version: 0 };
  } catch (error) {
    if (hasErrno(error, 'ENOENT', 'ENOTDIR')) return undefined;
    if (hasErrno(error, 'EISDIR')) return { data: Buffer.alloc(0), version: 0 };
    throw error;
  }
}

export function removeEmptyDirectory(file: string): void {
  try {
    fs.rmdirSync(file);
  } catch (error) {
    if (!hasErrno(error, 'ENOENT', 'ENOTEMPTY', 'EEXIST')) throw error;
  }
}

export function hasErrno(error: unknown, ...codes: string[]): boolean {
  return codes.includes((error as NodeJS.ErrnoException).code ?? '');
}
