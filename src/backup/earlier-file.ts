/** What `backup create` may do to a file that exists. A job can reuse one name, but must lose no only copy by that. */
import { stat } from 'node:fs/promises';
import { refused } from '../model/errors.js';
import { KeyFilter } from '../model/glob.js';
import { counted, formatNumber } from '../model/quantities.js';
import type { Header } from './file/format.js';
import { BackupFile } from './file/reader.js';

export type Scope = Pick<Header, 'product' | 'match'> & { readonly productKeys: number };

/** Whether it is a pipe or a device. */
export async function isStream(path: string): Promise<boolean> {
  const found = await stat(path).catch(() => undefined);
  return found !== undefined && !found.isFile() && !found.isDirectory();
}

/** Gives the header of the backup that a new one of this scope would replace, if there is one and it may go. */
export async function checkEarlierFile(
  path: string,
  scope: Scope,
  isForced: boolean,
  signal: AbortSignal,
): Promise<Header | undefined> {
  const found = await stat(path).catch(() => undefined);
  if (found === undefined || (found.isFile() && found.size === 0)) return undefined;
  const earlier = found.isFile() ? await BackupFile.headerOf(path, signal) : undefined;
  if (earlier?.kind !== 'backup') {
    const what = earlier ? 'may hold the only copy of deleted keys' : 'backup create did not write it';
    throw refused('file-exists', `${path} exists, and ${what}`, { hint: 'name another file, or remove that one' });
  }
  const loss = isForced ? undefined : describeLoss(earlier, scope);
  if (loss === undefined) return earlier;
  throw refused('file-exists', `${path} is a backup of ${loss}`, {
    hint: 'name another file; to replace that one all the same, add --force',
  });
}

function describeLoss({ product, match, productKeys = 0 }: Header, now: Scope): string | undefined {
  if (product !== now.product) return `another product, ${product}`;
  const isCovered = now.match.length === 0 || (match.length > 0 && match.every((glob) => now.match.includes(glob)));
  if (!isCovered)
    return match.length === 0 ? 'the whole product' : `the keys that match ${new KeyFilter(match).describe()}`;
  // After a flush, the earlier backup is the one that is needed.
  if (now.productKeys >= productKeys / 2) return undefined;
  return `a time when the product had ${counted(productKeys, 'key')}, and it has ${formatNumber(now.productKeys)} now`;
}
