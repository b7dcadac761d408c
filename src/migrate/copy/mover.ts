/** The mover that copies, and its checks. Every edit loads this file, so the engine is loaded only on use. */
import { asNumber } from '../../clients/resp.js';
import { takeCensus, totalOver } from '../../keyspace/census.js';
import { describeSlots } from '../../model/change.js';
import { refused } from '../../model/errors.js';
import { sum } from '../../model/quantities.js';
import { isSplit } from '../../model/routes.js';
import { slotOfKey } from '../../model/slots.js';
import { requireMaster, slotOf, slotsOwnedBy, withSlots } from '../../model/topology.js';
import { whyUnfollowable } from '../../transfer/feeds/server-feed.js';
import type { CheckContext, Mover, Pair } from '../mover.js';
import { isUnstarted } from '../slot-states.js';
import { unswitchedSlots, withCopy } from './journal.js';

export const copyMover: Mover = {
  check: checkCopyPair,

  sendHint: 'allow GET on the source and SET on the target',

  async sendKey({ remotes }, { source, target }, key) {
    const [from, to] = await Promise.all([remotes.server(source.address), remotes.server(target.address)]);
    const [value, ttl] = await Promise.all([from.call(['GET', key]), from.call(['PTTL', key])]);
    if (Buffer.isBuffer(value)) await to.call(['SET', key, value, 'PX', Math.max(1, asNumber(ttl))]);
  },

  async countKeys(context, move) {
    const { topology } = context.writer;
    const { address, keyspace, flavour } = await context.remotes.inspect(requireMaster(topology, move.source));
    if (flavour === 'codis')
      return totalOver((await takeCensus(context, address)).keys, unswitchedSlots(topology, move));
    // To count would take a scan of its own, so the keys are taken to be spread evenly.
    const held = Math.max(move.slots.length, slotsOwnedBy(topology, move.source).length);
    return Math.round((sum(keyspace.values()) * unswitchedSlots(topology, move).length) / held);
  },

  journal(topology, { source, target, slots }) {
    // A dashboard queued these, and would break the slots if it began them.
    const queued = slots.filter((slot) => isUnstarted(slotOf(topology, slot)));
    const unqueued = withSlots(topology, queued, (slot) => ({ ...slot, action: {} }));
    const returning = queued.filter((slot) => slotOf(topology, slot).action.return_trip);
    return withCopy(withCopy(unqueued, { source, target, slots: returning, return_trip: true }), {
      source,
      target,
      slots,
    });
  },

  // One scan of a source serves all its targets.
  bundle: (jobs) =>
    [...new Set(jobs.map(({ source }) => source))].map((group) => jobs.filter(({ source }) => source === group)),

  run: async (context, jobs) => (await import('./move.js')).moveByCopy(context, jobs),

  checkAbort: async (context, move) => (await import('./abort.js')).refuseUnsafeAbort(context, move),

  abort: async (context, move, force) => (await import('./abort.js')).abortCopy(context, move, force),
};

/** The first version with client tracking. */
export const OLDEST_STOCK_MAJOR = 6;

async function checkCopyPair(context: CheckContext, pair: Pair): Promise<void> {
  const { source, target } = pair;
  refuseUnsupportedPair(context, pair);
  const obstacle = await whyUnfollowable(context, source.address);
  if (obstacle !== undefined) {
    const other = source.flavour === 'codis' && target.flavour === 'codis' ? '; or use --method sync' : '';
    throw refused('feed-refused', `the keys cannot be copied while clients write: ${obstacle}`, {
      hint: `allow those commands on it${other}`,
    });
  }
  await refuseUnsupportedKeys(context, pair);
}

async function refuseUnsupportedKeys({ remotes, signal }: CheckContext, { move, source, target }: Pair): Promise<void> {
  if (move.slots.length === 0) return;
  const [{ readTraits }, { findUnsupportedKeys, unsupportedKeysRefusal }] = await Promise.all([
    import('../../transfer/redis/server-traits.js'),
    import('../../transfer/redis/unsupported-keys.js'),
  ]);
  const [slots, traits] = [new Set(move.slots), await readTraits(await remotes.server(target.address))];
  const found = await remotes.withConnection(source.address, (connection) =>
    findUnsupportedKeys([connection], [traits], { filter: (key) => slots.has(slotOfKey(key)), signal }),
  );
  const refusal = unsupportedKeysRefusal(found);
  if (refusal !== undefined) throw refusal;
}

function refuseUnsupportedPair({ topology, viaDashboard }: CheckContext, { move, source, target }: Pair): void {
  const stock = [target, source].find(({ flavour }) => flavour === 'stock');
  if (stock === undefined) return;
  const isQueued = (slot: number): boolean => slotOf(topology, slot).action.state === 'pending';
  if (viaDashboard && move.slots.some(isQueued)) {
    throw refused(
      'stock-needs-no-dashboard',
      `a dashboard cannot move slots ${stock === target ? 'to' : 'from'} ${stock.address}, a stock server`,
      {
        hint: 'take them out of its queue, then run the command again: codis-admin slot-migrate --abort',
      },
    );
  }
  const old = [source, target].find(
    ({ flavour, version }) => flavour === 'stock' && Number.parseInt(version) < OLDEST_STOCK_MAJOR,
  );
  if (old !== undefined) {
    throw refused(
      'unsupported-server',
      `${old.address} runs Redis ${old.version}; moves need ${OLDEST_STOCK_MAJOR} or newer`,
    );
  }
  const split = move.slots.filter((slot) => isSplit(slotOf(topology, slot)));
  if (split.length === 0) return;
  const message = `a dashboard began to move ${describeSlots(split)} with slot commands, which ${stock.address} lacks`;
  throw refused('unsupported-server', message, {
    hint: 'codis-admin check --deep shows where the keys are; give the slots to that group with slot-init --force',
  });
}
