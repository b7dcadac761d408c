/**
 * A folder as a store client, in Codis's layout: nodes are files under `data/`, written in `temp/` and renamed.
 * A write is on the disk when it returns. Reads are synchronous, which is several times quicker for a thousand small
 * files, and so is each comparison together with the renames that rely on it.
 */
import { createHash, randomUUID } from 'node:crypto';
import * as fs from 'node:fs';
import { dirname, join, resolve } from 'node:path';
import { promisify } from 'node:util';
import pLimit from 'p-limit';
import { CodisError, failed, messageOf } from '../model/errors.js';
import { allEnded } from '../model/stop.js';
import { LOCK_LIFETIME_MS, lockLost, metadataChanged } from './client.js';
import type { Client, HeldLock, StoredNode, Write } from './client.js';
import { isRunning, ownIdentity } from './lock-node.js';
import type { ProcessIdentity } from './lock-node.js';

const LOCK_ATTEMPTS = 5;

export function openFilesystem(directory: string): Client {
  const root = resolve(directory);
  const fileOf = (path: string): string => join(root, 'data', path);
  const temp = join(root, 'temp');

  function guarded<A extends unknown[], R>(action: (...args: A) => R | Promise<R>): (...args: A) => Promise<R> {
    return async (...args) => {
      try {
        return await action(...args);
      } catch (error) {
        if (error instanceof CodisError) throw error;
        const hint = 'check the folder, its permissions and its free space, then run the command again';
        throw failed('coordinator-refused', `cannot use ${root}: ${messageOf(error)}`, { hint });
      }
    };
  }

  function readChildren(path: string): Map<string, StoredNode> {
    const nodes = (list(fileOf(path)) ?? []).map((name) => [name, read(join(fileOf(path), name))] as const);
    return new Map(nodes.filter((entry): entry is [string, StoredNode] => entry[1] !== undefined));
  }

  /** Readers never see half a file. A link, unlike a rename, fails if the file exists. */
  function createExclusively(file: string, data: Buffer): Promise<boolean> {
    return withTempFiles(temp, [data], ([tempFile = '']) => {
      // Another run may remove the empty directory between the two steps.
      for (let attempt = 1; ; attempt++) {
        try {
          makeDirectory(dirname(file));
          fs.linkSync(tempFile, file);
          return true;
        } catch (error) {
          if (hasErrno(error, 'EEXIST')) return false;
          if (!hasErrno(error, 'ENOENT') || attempt === LOCK_ATTEMPTS) throw error;
        }
      }
    });
  }

  async function createLock(path: string, data: Buffer): Promise<HeldLock | undefined> {
    if (!(await createExclusively(fileOf(path), data))) return undefined;
    // An earlier holder may have stalled between its check and its renames. Without its temporary files, those fail.
    const prefix = `commit-${createHash('sha256').update(path).digest('hex')}-`;
    for (const name of list(temp) ?? []) if (name.startsWith(prefix)) fs.rmSync(join(temp, name), { force: true });

    function confirm(): void {
      if (!read(fileOf(path))?.data.equals(data)) throw lockLost(path);
    }
    async function commit(stages: readonly (readonly Write[])[]): Promise<Map<string, StoredNode>> {
      const check = (): void => {
        confirm();
        for (const { path, expected } of stages.flat()) {
          const found = read(fileOf(path));
          if (found && expected ? !found.data.equals(expected.data) : found !== expected) throw metadataChanged(path);
        }
      };
      await apply(stages, check, prefix).catch((error: unknown) => {
        if (hasErrno(error, 'ENOENT')) confirm();
        throw error;
      });
      return new Map(stages.flat().flatMap(({ path, data }) => (data ? [[path, { data, version: 0 }]] : [])));
    }
    return { confirm: guarded(confirm), commit: guarded(commit) };
  }

  /** Each stage is on the disk before the next begins, so that a power cut cannot change their order. */
  function apply(
    stages: readonly (readonly Pick<Write, 'path' | 'data'>[])[],
    check?: () => void,
    prefix = '',
  ): Promise<void> {
    const contents = stages.flat().flatMap(({ data }) => data ?? []);
    return withTempFiles(
      temp,
      contents,
      (tempFiles) => {
        check?.();
        for (const stage of stages) {
          const parents = new Set(stage.map(({ path }) => dirname(fileOf(path))));
          parents.forEach(makeDirectory);
          for (const { path, data } of stage) {
            if (data === undefined) fs.rmSync(fileOf(path), { force: true });
            else fs.renameSync(tempFiles.shift() ?? '', fileOf(path));
          }
          parents.forEach(syncDirectory);
        }
      },
      prefix,
    );
  }

  function removeTree(path: string): void {
    fs.rmSync(fileOf(path), { recursive: true, force: true });
    syncDirectory(dirname(fileOf(path)));
  }

  /**
   * Comparing and deleting are two steps, and a slow remover could delete the lock of a quick one. So a remover first
   * claims the right to delete this very lock. The claim of a remover that died is skipped, never reused.
   */
  async function removeLock(path: string, data: Buffer): Promise<boolean> {
    const prefix = join(temp, `unlock-${createHash('sha256').update(path).update(data).digest('hex')}`);
    const claims: string[] = [];
    for (;;) {
      const claim = `${prefix}.${claims.length}`;
      claims.push(claim);
      if (await createExclusively(claim, Buffer.from(JSON.stringify(ownIdentity())))) break;
      if (!isAbandoned(claim)) return false;
    }
    const same = read(fileOf(path))?.data.equals(data) ?? false;
    if (same) removeTree(path);
    for (const claim of claims) fs.rmSync(claim, { force: true });
    return same;
  }

  return {
    ended: false,
    locksLapse: false,
    hasTransactions: false,
    needsFencing: false,
    list: guarded((path) => list(fileOf(path))),
    read: guarded((path) => read(fileOf(path))),
    readChildren: guarded(readChildren),
    put: guarded((path, data) => apply([[{ path, data }]])),
    createLock: guarded(createLock),
    removeLock: guarded(removeLock),
    removeTree: guarded(removeTree),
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

/** Syncs that run together share a commit of the disk's journal. */
const SYNCS_AT_ONCE = 16;
const fsync = promisify(fs.fsync);

/**
 * Writes each content to a new file in `directory`, and calls `use` with their names. They are on the disk by then: a
 * file that is renamed into place before it is synced can be empty after a power cut.
 */
async function withTempFiles<T>(
  directory: string,
  contents: readonly Buffer[],
  use: (tempFiles: string[]) => T,
  prefix = '',
): Promise<T> {
  const tempFiles = contents.map((data) => ({ file: join(directory, prefix + randomUUID()), data }));
  const limit = pLimit(SYNCS_AT_ONCE);
  try {
    makeDirectory(directory);
    await allEnded(tempFiles.map(({ file, data }) => limit(writeSynced, file, data)));
    return use(tempFiles.map(({ file }) => file));
  } finally {
    for (const { file } of tempFiles) fs.rmSync(file, { force: true });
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
function makeDirectory(directory: string): void {
  const first = fs.mkdirSync(directory, { recursive: true });
  for (let made = directory; first !== undefined && made.length >= first.length; made = dirname(made)) {
    syncDirectory(dirname(made));
  }
}

/** A new, renamed or deleted name is on the disk only once its directory is synced. */
function syncDirectory(directory: string): void {
  let descriptor: number | undefined;
  try {
    descriptor = fs.openSync(directory, 'r');
    fs.fsyncSync(descriptor);
  } catch (error) {
    // The directory is gone, or is on a filesystem that syncs no directories.
    if (!hasErrno(error, 'ENOENT', 'EINVAL', 'ENOTSUP', 'EISDIR', 'EPERM')) throw error;
  } finally {
    if (descriptor !== undefined) fs.closeSync(descriptor);
  }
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
