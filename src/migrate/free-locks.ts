/** A killed run can leave slots locked. Their clients must not wait for checks that a dead proxy or server fails. */
import { setTimeout } from 'node:timers/promises';
import type { WriteContext } from '../live/context.js';
import { readProxyTable } from '../live/proxy-tables.js';
import type { ProxyTable } from '../live/proxy-tables.js';
import { groupByPair, unfinishedSlots } from '../model/moves.js';
import { unlockLeftovers } from './move.js';
import { refuseStaleJournal } from './preflight/stale-journal.js';

/** How long the other proxies get once one has answered. */
const STRAGGLER_WAIT_MS = 250;

/** For a command that moves slots, before its checks. It changes no key, and no slot's state. */
export async function freeLockedSlots(context: WriteContext): Promise<void> {
  const { topology } = context.writer;
  const started = unfinishedSlots(topology).filter(({ state }) => state !== 'pending');
  if (started.length === 0 || topology.corrupt.length > 0) return;
  const tables = await readPromptTables(context);
  const locked = started.filter(({ slot }) => tables.some(({ routes }) => routes[slot]?.locked));
  if (locked.length === 0) return;
  refuseStaleJournal(topology, tables);
  await unlockLeftovers(context, groupByPair(locked));
}

async function readPromptTables({ remotes, writer: { topology } }: WriteContext): Promise<ProxyTable[]> {
  const tables: ProxyTable[] = [];
  const reads = topology.proxies.map(async (proxy) => tables.push(await readProxyTable(remotes, topology, proxy)));
  const patience = Promise.any(reads).then(() => setTimeout(STRAGGLER_WAIT_MS, undefined, { ref: false }));
  await Promise.race([Promise.allSettled(reads), patience.catch(() => undefined)]);
  return [...tables];
}
