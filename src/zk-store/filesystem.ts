/**
 * A folder as a store client, in Codis's layout: nodes are files under `data/`, written in `temp/` and renamed.
 * The calls are synchronous, which is several times quicker for a thousand small files.
 */
import { createHash, randomUUID } from 'node:crypto';
import * as fs from 'node:fs';
import { dirname, join, resolve } from 'node:path';
import { CodisError, failed, messageOf } from '../model/errors.js';
import { LOCK_LIFETIME_MS, lockLost, metadataChanged } from './client.js';
import type { Client, HeldLock, StoredNode, Write } from './client.js';
import { isRunning, ownIdentity, type ProcessIdentity } from './process-identity.js';

const LOCK_ATTEMPTS = 5;

export function openFilesystem(directory: string): Client {
  const root = resolve(directory);
  const fileOf = (path: string): string => join(root, 'data', path);

  function guarded<A extends unknown[], R>(action: (...args: A) => R): (...args: A) => Promise<R> {
    return (...args) => {
      try {
        return Promise.resolve(action(...args));
      } catch (error) {
        if (error instanceof CodisError) return Promise.reject(error);
        const hint = 'check the folder, its permissions and its free space, then run the command again';
        return Promise.reject(failed('coordinator-refused', `cannot use ${root}: ${messageOf(error)}`, { hint }));
      }
    };
  }

  function readChildren(path: string): Map<string, StoredNode> {
    const nodes = (list(fileOf(path)) ?? []).map((name) => [name, read(join(fileOf(path), name))] as const);
    return new Map(nodes.filter((entry): entry is [string, StoredNode] => entry[1] !== undefined));
  }

  /** Readers never see half a file. A link, unlike a rename, fails if the file exists. */
  function publish(file: string, data: Buffer, place: typeof fs.linkSync): void {
    const draft = join(root, 'temp', randomUUID());
    try {
      fs.writeFileSync(draft, data);
      place(draft, file);
    } finally {
      fs.rmSync(draft, { force: true });
    }
  }

  function createExclusively(file: string, data: Buffer): boolean {
    fs.mkdirSync(join(root, 'temp'), { recursive: true });
    // Another run may remove the empty directory between the two steps.
    for (let attempt = 1; ; attempt++) {
      try {
        fs.mkdirSync(dirname(file), { recursive: true });
        publish(file, data, fs.linkSync);
        return true;
      } catch (error) {
        if (hasErrno(error, 'EEXIST')) return false;
        if (!hasErrno(error, 'ENOENT') || attempt === LOCK_ATTEMPTS) throw error;
      }
    }
  }

  function createLock(path: string, data: Buffer): HeldLock | undefined {
    if (!createExclusively(fileOf(path), data)) return undefined;
    function confirm(): void {
      if (!read(fileOf(path))?.data.equals(data)) throw lockLost(path);
    }
    function commit(stages: readonly (readonly Write[])[]): Map<string, StoredNode> {
      confirm();
      return apply(stages.flat());
    }
    return { confirm: guarded(confirm), commit: guarded(commit) };
  }

  function apply(writes: readonly Write[]): Map<string, StoredNode> {
    for (const { path, expected } of writes) {
      const found = read(fileOf(path));
      if (found && expected ? !found.data.equals(expected.data) : found !== expected) throw metadataChanged(path);
    }
    for (const parent of new Set([join(root, 'temp'), ...writes.map(({ path }) => dirname(fileOf(path)))])) {
      fs.mkdirSync(parent, { recursive: true });
    }
    const written = new Map<string, StoredNode>();
    for (const { path, data } of writes) {
      if (data === undefined) {
        fs.rmSync(fileOf(path), { force: true });
      } else {
        publish(fileOf(path), data, fs.renameSync);
        written.set(path, { data, version: 0 });
      }
    }
    return written;
  }

  /**
   * Comparing and deleting are two steps, and a slow remover could delete the lock of a quick one. So a remover first
   * claims the right to delete this very lock. The claim of a remover that died is passed over, never reused.
   */
  function removeLock(path: string, data: Buffer): boolean {
    const prefix = join(root, 'temp', `unlock-${createHash('sha256').update(path).update(data).digest('hex')}`);
    const claims: string[] = [];
    for (;;) {
      const claim = `${prefix}.${claims.length}`;
      claims.push(claim);
      if (createExclusively(claim, Buffer.from(JSON.stringify(ownIdentity())))) break;
      if (!isAbandoned(claim)) return false;
    }
    const same = read(fileOf(path))?.data.equals(data) ?? false;
    if (same) fs.rmSync(fileOf(path), { recursive: true });
    for (const claim of claims) fs.rmSync(claim, { force: true });
    return same;
  }

  return {
    ended: false,
    locksLapse: false,
    list: guarded((path) => list(fileOf(path))),
    read: guarded((path) => read(fileOf(path))),
    readChildren: guarded(readChildren),
    put: guarded((path, data) => void apply([{ path, data, expected: read(fileOf(path)) }])),
    createLock: guarded(createLock),
    removeLock: guarded(removeLock),
    removeTree: guarded((path) => fs.rmSync(fileOf(path), { recursive: true, force: true })),
    removeEmptyDirectory: guarded((path) => removeEmptyDirectory(fileOf(path))),
    close: () => Promise.resolve(),
  };
}

function isAbandoned(claim: string): boolean {
  const writtenAt = fs.statSync(claim, { throwIfNoEntry: false })?.mtimeMs;
  const text = read(claim)?.data.toString();
  if (writtenAt === undefined || text === undefined) return false;
  // A power cut can leave the file empty.
  const running = text === '' ? false : isRunning(JSON.parse(text) as ProcessIdentity, true);
  return running === undefined ? Date.now() - writtenAt > LOCK_LIFETIME_MS : !running;
}

function list(file: string): string[] | undefined {
  try {
    return fs.readdirSync(file);
  } catch (error) {
    if (hasErrno(error, 'ENOENT')) return undefined;
    if (hasErrno(error, 'ENOTDIR') && fs.existsSync(file)) return [];
    throw error;
  }
}

function read(file: string): StoredNode | undefined {
  try {
    return { data: fs.readFileSync(file), version: 0 };
  } catch (error) {
    if (hasErrno(error, 'ENOENT', 'ENOTDIR')) return undefined;
    if (hasErrno(error, 'EISDIR')) return { data: Buffer.alloc(0), version: 0 };
    throw error;
  }
}

function removeEmptyDirectory(file: string): void {
  try {
    fs.rmdirSync(file);
  } catch (error) {
    if (!hasErrno(error, 'ENOENT', 'ENOTEMPTY', 'EEXIST')) throw error;
  }
}

function hasErrno(error: unknown, ...codes: string[]): boolean {
  return codes.includes((error as NodeJS.ErrnoException).code ?? '');
}
