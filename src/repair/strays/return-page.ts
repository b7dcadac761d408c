/** Returns one page of strays. The order keeps them safe: watch, store, see the replicas have them, delete. */
import type { Context } from '../../clients/context.js';
import { measureKeys } from '../../clients/key-size.js';
import type { RedisConnection } from '../../clients/redis.js';
import { readInfo } from '../../clients/server-info.js';
import type { DeletionPermit } from '../../deletion/guard.js';
import { freeMemory } from '../../migrate/memory-guard.js';
import type { MemoryGuard } from '../../migrate/memory-guard.js';
import { sum } from '../../model/quantities.js';
import type { StrayWork } from '../../model/strays.js';
import type { End, StrayEnds } from './ends.js';
import type { Lot } from './lots.js';
import { isLarge, PutBack } from './put-back.js';

export interface Route {
  readonly group: number;
  readonly lot: Lot;
  readonly ends: StrayEnds;
  readonly stray: End;
  readonly owner: End;
  readonly memory: MemoryGuard;
  readonly permit: DeletionPermit;
}

export class PageReturner {
  private readonly putBack: PutBack;

  constructor(
    context: Context,
    private readonly route: Route,
    private readonly work: StrayWork,
  ) {
    this.putBack = new PutBack(context, route.stray, route.owner);
  }

  async returnPage(database: number, keys: readonly Buffer[]): Promise<void> {
    const { group, lot, ends, stray, owner, memory, permit } = this.route;
    const { absent, equal } = await ends.classify(group, lot, database, keys);
    if (absent.length + equal.length === 0) return;
    // Whatever made the strays may still write them. Conflicts are not watched, or one would hold up its whole page.
    const [, info] = await Promise.all([
      stray.server.callIn(database, ['WATCH', ...absent, ...equal]),
      readInfo(stray.server, 'memory'),
    ]);
    const sizes = await measureKeys(stray.server, [...absent, ...equal]);
    const incoming = sizes.slice(0, absent.length);
    if (absent.length > 0) await memory.admit(sum(incoming.map(({ bytes }) => bytes)));
    const stored = await this.putBack.store(database, incoming);
    this.work.returned += stored.length;
    const safe = [...stored, ...(await ends.classify(group, lot, database, equal)).equal];

    await Promise.all([permit.confirmKeepers(), memory.confirmNoEviction()]);
    // The guard would reconnect to an owner that has restarted. This connection would not.
    await owner.server.call(['PING']);
    // A transaction would free a large key in one go, and a full server queues no command in one.
    const largeNames = new Set(sizes.filter(isLarge).map(({ key }) => key.toString('latin1')));
    const isWatched = (key: Buffer): boolean => freeMemory(info) > 0 && !largeNames.has(key.toString('latin1'));
    const [watched, rest] = [safe.filter(isWatched), safe.filter((key) => !isWatched(key))];
    const deleted = watched.length > 0 ? await permit.deleteWatchedKeys(watched) : 0;
    this.work.deleted += deleted;
    const isUnwritten = watched.length > 0 ? deleted > 0 : await endWatch(stray.server);
    if (!isUnwritten) return;
    await permit.deleteKeys(database, rest);
    this.work.deleted += rest.length;
  }
}

/** Says whether the watched keys are as they were. */
async function endWatch(server: RedisConnection): Promise<boolean> {
  const [, replies] = await Promise.all([server.call(['MULTI']), server.call(['EXEC'])]);
  return replies !== null;
}
