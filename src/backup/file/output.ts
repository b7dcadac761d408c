/** Where the bytes of a backup go. Each kind keeps a failure from leaving something that passes for a whole file. */
import { randomBytes } from 'node:crypto';
import { open, readdir, realpath, rename, rm, stat } from 'node:fs/promises';
import type { FileHandle } from 'node:fs/promises';
import { hostname } from 'node:os';
import { basename, dirname, join } from 'node:path';
import { getSystemErrorMap } from 'node:util';
import { failed, messageOf, refused } from '../../model/errors.js';

export interface Output {
  readonly name: string;
  /** Call it for one piece at a time. */
  write(bytes: Buffer): Promise<void>;
  /** What has been written outlives a crash of the host. */
  sync(): Promise<void>;
  finish(): Promise<void>;
  /** Drops what cannot be used. Never fails. */
  abandon(): Promise<void>;
}

/** A backup holds users' data. */
const OWNER_ONLY = 0o600;

export function describeSystemError(error: unknown): string {
  return getSystemErrorMap().get((error as NodeJS.ErrnoException).errno ?? 0)?.[1] ?? messageOf(error);
}

async function writing<T>(name: string, work: () => Promise<T>): Promise<T> {
  try {
    return await work();
  } catch (error) {
    throw failed('cannot-write', `cannot write ${name}: ${describeSystemError(error)}`, {
      hint: 'make room there, or name another file',
      cause: error,
    });
  }
}

/** A reader that gets only a part finds no closing note. */
export function streamOutput(name: string, stream: NodeJS.WritableStream): Output {
  const nothing = (): Promise<void> => Promise.resolve();
  // Each write reports its own failure.
  stream.on('error', () => undefined);
  const write = (bytes: Buffer): Promise<void> =>
    new Promise((resolve, reject) => void stream.write(bytes, (error) => (error ? reject(error) : resolve())));
  return {
    name,
    write: (bytes) => writing(name, () => write(bytes)),
    sync: nothing,
    finish: nothing,
    abandon: nothing,
  };
}

/** Writes under another name, which replaces any earlier file only once all is on the disk. */
export async function replacingOutput(name: string): Promise<Output> {
  const path = await realpath(name).catch(() => name);
  const prefix = `${basename(path)}.${hostname()}.`;
  const partial = join(dirname(path), `${prefix}${process.pid}.${randomBytes(4).toString('hex')}.partial`);
  const file = await writing(name, () => open(partial, 'wx', OWNER_ONLY));
  await removeLeftovers(dirname(path), prefix);
  const finish = async (): Promise<void> => {
    await file.sync();
    await file.close();
    await rename(partial, path);
    await syncFolder(path);
  };
  return {
    name,
    write: (bytes) => writing(name, () => file.appendFile(bytes)),
    sync: () => writing(name, () => file.sync()),
    finish: () => writing(name, finish),
    abandon: async () => void (await Promise.allSettled([file.close(), rm(partial, { force: true })])),
  };
}

/** Writes under the final name, since what is synced must be found there after a kill. It replaces no file. */
export async function growingOutput(name: string): Promise<Output> {
  await refuseExisting(name);
  const file: FileHandle = await writing(name, () => open(name, 'ax', OWNER_ONLY));
  let [written, synced] = [0, 0];
  const sync = async (): Promise<void> => {
    const size = written;
    await file.datasync();
    if (synced === 0) await syncFolder(name);
    synced = size;
  };
  return {
    name,
    write: (bytes) => writing(name, () => file.appendFile(bytes).then(() => void (written += bytes.length))),
    sync: () => writing(name, sync),
    finish: () => writing(name, () => sync().then(() => file.close())),
    async abandon() {
      await (synced === 0 ? rm(name) : file.truncate(synced)).catch(() => undefined);
      await file.close().catch(() => undefined);
    },
  };
}

export async function refuseExisting(name: string): Promise<void> {
  if ((await stat(name).catch(() => undefined)) === undefined) return;
  throw refused('file-exists', `${name} exists, and may hold the only copy of other keys`, {
    hint: 'name a new file',
  });
}

async function syncFolder(path: string): Promise<void> {
  const folder = await open(dirname(path), 'r');
  // Some file systems cannot sync a folder.
  await folder
    .sync()
    .catch((error: NodeJS.ErrnoException) => {
      if (error.code !== 'EINVAL') throw error;
    })
    .finally(() => folder.close());
}

/** Those of runs on this host that were killed, which would fill the disk. */
async function removeLeftovers(folder: string, prefix: string): Promise<void> {
  for (const name of await readdir(folder).catch(() => [])) {
    const [, pid] = (name.startsWith(prefix) && /^(\d+)\.[0-9a-f]{8}\.partial$/.exec(name.slice(prefix.length))) || [];
    if (pid !== undefined && isGone(Number(pid))) await rm(join(folder, name)).catch(() => undefined);
  }
}

function isGone(pid: number): boolean {
  try {
    return !process.kill(pid, 0);
  } catch (error) {
    return (error as NodeJS.ErrnoException).code === 'ESRCH';
  }
}
