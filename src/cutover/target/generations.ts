/** Marks in the ledger, which tell a later run of the data generation in which each source was followed. */
import type { KeyCommand } from '../../transfer/redis/destination.js';
import type { Ends } from '../sides.js';
import type { SourceGroup } from '../sources.js';
import { fingerprintOf, Ledger } from './ledger.js';

export async function markFollowed(ends: Ends): Promise<void> {
  await callOnMarks(ends, 'SADD');
}

/** The sources that are as an earlier run knew them. */
export async function findFollowed(ends: Ends): Promise<SourceGroup[]> {
  const found = await callOnMarks(ends, 'SISMEMBER');
  return ends.sources.filter((_, index) => found[index] === 1);
}

function callOnMarks({ sources, target, databases }: Ends, command: 'SADD' | 'SISMEMBER'): Promise<unknown[]> {
  const ledger = new Ledger(target, databases.onTarget(databases.only ?? 0));
  // Negative, so that it is no key's fingerprint.
  const markOf = ({ dataGeneration, slots }: SourceGroup): number =>
    -1 - fingerprintOf(Buffer.from(`${dataGeneration}/${slots.join()}`));
  return ledger.call(sources.map((source): KeyCommand => [command, ledger.nameOf(0), markOf(source)]));
}
