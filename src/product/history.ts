/** Leaves an entry in the history for each piece of work that changes something. */
import { truncateForRecord, withoutPasswords } from '../model/audit.js';
import type { HistoryEntry } from '../model/audit.js';
import { exitCodeOf, messageOf } from '../model/errors.js';
import { newRecordId } from '../zk-store/records.js';
import type { Cluster } from './cluster.js';

const MAX_LINES = 20;

/**
 * The entry is written first, so that a killed process leaves one too. A failed write never fails the work. `changes`
 * can be a function, which is asked again at the end.
 */
export async function withHistory<T>(
  cluster: Cluster,
  changes: readonly string[] | (() => readonly string[]),
  work: () => Promise<T>,
  caller = cluster.caller,
): Promise<T> {
  const { settings, report, signal } = cluster;
  const storable = (text: string): string => truncateForRecord(withoutPasswords(text, settings));
  const warn = (error: unknown): void =>
    report.warn(`this change may be missing from the history: ${messageOf(error)}`);
  const records = await cluster.records().catch(warn);
  if (!records) return work();

  const [id, startedAt] = [newRecordId(), new Date()];
  const write = (end: Pick<HistoryEntry, 'exitCode' | 'elapsedMs' | 'error'>): Promise<void> => {
    const lines = typeof changes === 'function' ? changes() : changes;
    const rest = lines.length > MAX_LINES ? [`and ${lines.length - MAX_LINES} more`] : [];
    const stored = [...lines.slice(0, MAX_LINES).map(storable), ...rest];
    return records.writeHistory(id, { at: startedAt.toISOString(), ...caller, changes: stored, ...end }).catch(warn);
  };
  const end = (exitCode: number, error: string | null): Promise<unknown> =>
    Promise.all([
      write({ exitCode, error, elapsedMs: Math.max(0, Date.now() - startedAt.getTime()) }),
      // The next change trims what this one cannot.
      records.trimHistory().catch(() => {}),
    ]);

  await write({ exitCode: null, elapsedMs: null, error: null });
  try {
    const result = await work();
    await end(0, null);
    return result;
  } catch (error) {
    await end(exitCodeOf(error, signal), storable(messageOf(error)));
    throw error;
  }
}
