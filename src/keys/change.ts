/** What `key delete` and `key expire` share: the preview, the scans, the history and the choice of where to write. */
import { refuseExisting } from '../backup/file/output.js';
import { isReplyError } from '../clients/redis.js';
import type { RedisConnection } from '../clients/redis.js';
import { afterChanges } from '../edit/edit.js';
import { failed, hasCode } from '../model/errors.js';
import { counted } from '../model/quantities.js';
import { slotOfKey } from '../model/slots.js';
import type { Cluster } from '../product/cluster.js';
import { withHistory } from '../product/history.js';
import { listKeys, warnOfStrays } from './list.js';
import type { Listing } from './list.js';
import { refuseSentSlots } from './placement.js';
import type { Placement } from './placement.js';
import { ProxySession } from './proxy-session.js';
import { withKeyScanner } from './scan.js';
import type { KeyBatch, KeyScanner, KeySelection, KeyVisitor } from './scan.js';

export interface ChangeRequest extends KeySelection {
  readonly sessionAuth: string | undefined;
  /** The file in which a deletion saves the keys. */
  readonly backup?: string;
}

export interface WriteBatch extends KeyBatch {
  /** Present if the keys are in moving slots. It takes the writes in place of the server. */
  readonly proxy?: RedisConnection;
}

/** The keys that one scan has left as they are. */
export interface KeptKeys {
  /** They were written too often. */
  busy: number;
  /** They had been deleted, and are there again. */
  recreated: number;
}

export interface KeyChange {
  readonly phase: 'delete' | 'expire';
  /** How many keys have been changed. */
  readonly count: number;
  readonly kept?: KeptKeys;
  /** For the history, such as `delete the keys that match a*`. */
  readonly intent: string;
  /** Such as `3 keys deleted`. */
  describeDone(mayCountTooFew: boolean): string;
  apply(batch: WriteBatch): Promise<void>;
  readonly visitOwn?: KeyVisitor['visitOwn'];
  /** Runs after the last scan, and before the result is recorded. */
  finish?(): Promise<void>;
}

export interface ChangeResult {
  /** How many were left out. */
  readonly strays: number;
  /** A write has failed in a way that does not show whether it was done. */
  readonly mayCountTooFew: boolean;
}

/** Each scan checks the one before it. Clients that keep creating such keys would make them go on for ever. */
const MAX_SCANS = 3;

/** Counts the keys that the change would take, after its checks. */
export async function previewChange(cluster: Cluster, request: ChangeRequest): Promise<Listing> {
  if (request.backup !== undefined) await refuseExisting(request.backup);
  return withProxy(cluster, request, (proxies) => listKeys(cluster, { ...request, check: checkOf(request, proxies) }));
}

export function changeKeys(cluster: Cluster, request: ChangeRequest, change: KeyChange): Promise<ChangeResult> {
  let [hasEnded, mayCountTooFew] = [false, false];
  const apply: KeyChange['apply'] = (batch) =>
    change.apply(batch).catch((error: unknown) => {
      // A proxy answers with an error when it loses a server's answer.
      mayCountTooFew ||= hasCode(error, 'server-unreachable') || (batch.proxy !== undefined && isReplyError(error));
      throw error;
    });
  const describeDone = (): string => change.describeDone(mayCountTooFew);
  const history = (): string[] => [hasEnded ? `${change.intent}: ${describeDone()}` : change.intent];
  return withProxy(cluster, request, (proxies) =>
    withKeyScanner(cluster, `key-${change.phase}`, request, async (scanner) => {
      const visitor = visitorOf(request, change, apply, proxies);
      await visitor.check?.(scanner.placement);
      return withHistory(cluster, history, async () => {
        try {
          const strays = await scanUntilDone(cluster, scanner, change, visitor);
          warnOfStrays(cluster, request, strays);
          if (mayCountTooFew) cluster.report.warn('an answer was lost, so the count may be too low');
          return { strays, mayCountTooFew };
        } catch (error) {
          const hasBegun = change.count > 0 || mayCountTooFew || hasCode(error, 'interrupted');
          throw hasBegun ? afterChanges(error, describeDone()) : error;
        } finally {
          hasEnded = true;
        }
      });
    }),
  );
}

function visitorOf(
  request: ChangeRequest,
  change: KeyChange,
  apply: KeyChange['apply'],
  proxies: ProxySession,
): KeyVisitor {
  return {
    phase: change.phase,
    check: checkOf(request, proxies),
    visitOwn: change.visitOwn,
    async visit(batch) {
      const { moving, topology } = batch.placement;
      if (moving.size === 0 || request.backup !== undefined) return apply(batch);
      const [atRest, onTheMove] = [[] as Buffer[], [] as Buffer[]];
      for (const key of batch.keys) (moving.has(slotOfKey(key)) ? onTheMove : atRest).push(key);
      if (atRest.length > 0) await apply({ ...batch, keys: atRest });
      if (onTheMove.length === 0) return;
      await apply({ ...batch, keys: onTheMove, proxy: await proxies.connection(topology) });
    },
  };
}

async function scanUntilDone(
  { report }: Cluster,
  scanner: KeyScanner,
  change: KeyChange,
  visitor: KeyVisitor,
): Promise<number> {
  const { kept = { busy: 0, recreated: 0 } } = change;
  let last = await scanner.scan(visitor);
  let { hasRepeated } = last;
  const afterFirst = change.count;
  for (let scans = 1; last.visited > 0 && scans < MAX_SCANS; scans++) {
    [kept.busy, kept.recreated] = [0, 0];
    last = await scanner.scan({ ...visitor, visit: (batch) => visitor.visit({ ...batch, isRepeat: true }) });
    hasRepeated ||= last.hasRepeated;
  }
  await change.finish?.();
  if (last.visited === 0) return last.strays;
  // After a move or a failover, a key that is there again may be the old one.
  const left = kept.busy + (hasRepeated ? kept.recreated : 0);
  if (left > 0) {
    throw failed('keys-left', `left ${counted(left, 'key')} that changed or moved while being saved`, {
      hint: 'keep this backup; stop the clients that write them, and run the command again with a new file',
    });
  }
  if (change.count === afterFirst && kept.recreated === 0) {
    throw failed('keys-left', `${counted(last.visited, 'key')} could not be changed`, {
      hint: 'codis-admin check --deep',
    });
  }
  report.warn('clients keep creating keys that match, so there are some that are newer than this command');
  return last.strays;
}

function checkOf({ backup }: ChangeRequest, proxies: ProxySession): (placement: Placement) => Promise<void> {
  return async (placement) => {
    if (backup !== undefined) refuseSentSlots(placement);
    else if (placement.moving.size > 0) await proxies.connection(placement.topology);
  };
}

async function withProxy<T>(
  cluster: Cluster,
  { sessionAuth }: ChangeRequest,
  work: (proxies: ProxySession) => Promise<T>,
): Promise<T> {
  const proxies = new ProxySession(cluster, sessionAuth);
  try {
    return await work(proxies);
  } finally {
    await proxies.close();
  }
}
