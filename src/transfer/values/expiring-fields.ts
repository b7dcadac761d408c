/** From Redis 7.4 and Valkey 9 a hash with no TTL ends with its last field, and each server removes it in its own time. */
import { isReplyError } from '../../clients/redis.js';
import { SCAN_START } from '../redis/member-reader.js';
import type { MemberReader } from '../redis/member-reader.js';
import { PageSize } from '../redis/page-size.js';
import { isEnding } from './ttl.js';

/** Whether the key is gone, or is a hash whose fields are all so near their end that a true copy of it may be gone. */
export async function isEndingHash(reader: MemberReader, key: Buffer, toleranceMs: number): Promise<boolean> {
  const [hash, size] = [{ key, type: 'hash' } as const, new PageSize()];
  let cursor = SCAN_START;
  try {
    do {
      const page = await reader.scan(hash, cursor, size);
      const ttls = await reader.expiries(hash, page.members, 'HPTTL');
      if (!ttls.every((ttl) => isEnding(ttl, toleranceMs))) return false;
      cursor = page.cursor;
    } while (cursor !== SCAN_START);
    return true;
  } catch (error) {
    if (isReplyError(error, /WRONGTYPE/)) return false;
    throw error;
  }
}
