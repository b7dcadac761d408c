/** What the groups' keys say about who owns each slot. */
import type { Context } from '../../clients/context.js';
import { takeCensus } from '../../keyspace/census.js';
import { readReceipt, STAGES } from '../../migrate/copy/receipt.js';
import { isReceiptKey } from '../../model/own-keys.js';
import { ALL_SLOTS } from '../../model/slots.js';
import { allEnded } from '../../model/stop.js';
import type { Arrival, SlotEvidence } from '../../plan/rebuild-slots.js';
import type { Found } from './servers.js';

export async function askGroups(
  context: Context,
  members: ReadonlyMap<number, readonly Found[]>,
): Promise<Omit<SlotEvidence, 'claims'>> {
  const { remotes, report } = context;
  const arrivals: Arrival[] = [];
  const counts = [...members].map(async ([group, servers]) => {
    // The slots of a group whose master is dead would else seem empty, and go to another.
    const address = servers.find(({ server }) => server !== undefined)?.address;
    if (address !== servers[0]?.address) {
      const counting = address === undefined ? 'are not counted' : `are counted on ${address}`;
      report.warn(`${servers[0]?.address}, the master of group ${group}, does not answer, so its keys ${counting}`);
    }
    if (address === undefined) return [group, undefined] as const;
    const { keys, ownKeys } = await takeCensus(context, address);
    for (const key of ownKeys.filter(isReceiptKey)) {
      const stages = (await readReceipt(await remotes.server(address), key))?.stages ?? '';
      for (const slot of ALL_SLOTS.filter((each) => (stages[each] ?? STAGES.none) !== STAGES.none)) {
        arrivals.push({
          slot,
          group,
          hasSwitched: stages[slot] === STAGES.switched || stages[slot] === STAGES.disputed,
        });
      }
    }
    return [group, keys] as const;
  });
  return { keys: new Map(await allEnded(counts)), arrivals };
}
