/** Says why a saved plan no longer fits: what has changed since, and who changed it. */
import type { HistoryEntry } from '../model/history.js';
import { describeCaller } from '../model/run.js';
import { formatSlots } from '../model/slots.js';
import { slotsOwnedBy, type Topology } from '../model/topology.js';
import { settled } from './layout.js';

const MOST_DIFFERENCES = 6;
const MOST_AUTHORS = 3;

/** What a plan's fingerprint covers, by subject, in words. */
export function factsOf(recorded: Topology): Record<string, string> {
  const topology = settled(recorded);
  const facts = topology.groups.flatMap(({ id, servers }) => [
    [`group ${id}`, `has ${servers.map(({ server }) => server).join(', ') || 'no server'}`],
    [`the slots of group ${id}`, formatSlots(slotsOwnedBy(topology, id))],
  ]);
  const lists = {
    'the proxies': topology.proxies.map(({ admin_addr }) => admin_addr).sort(),
    'the sentinels': topology.sentinels.servers?.toSorted() ?? [],
    'the drained groups': topology.journal.drained,
  };
  const listed = Object.entries(lists).map(([subject, list]) => [subject, list.join(', ')]);
  return Object.fromEntries([...facts, ...listed].filter(([, value]) => value !== '')) as Record<string, string>;
}

export function describeDifferences(saved: Readonly<Record<string, string>>, topology: Topology): string[] {
  const [before, after] = [new Map(Object.entries(saved)), new Map(Object.entries(factsOf(topology)))];
  const differences = [...new Set([...before.keys(), ...after.keys()])].flatMap((subject) => {
    const [was, is] = [before.get(subject), after.get(subject)];
    if (was === is) return [];
    if (subject.startsWith('the ')) return `${subject} were ${was ?? 'none'} and are ${is ?? 'none'}`;
    return `${subject} ${is === undefined ? 'is gone' : was === undefined ? 'is new' : `now ${is}`}`;
  });
  return withAtMost(differences, MOST_DIFFERENCES);
}

/** The commands that were at work at `since`, or later. */
export function describeAuthors(history: readonly HistoryEntry[], since: string): string[] {
  const later = history.filter(({ at, elapsedMs }) => Date.parse(at) + (elapsedMs ?? 0) >= Date.parse(since));
  const authors = later.map((entry) => `${describeCaller(entry)} ran "${entry.command}" at ${entry.at}`);
  return withAtMost(authors, MOST_AUTHORS);
}

function withAtMost(lines: readonly string[], most: number): string[] {
  return lines.length <= most ? [...lines] : [...lines.slice(0, most), `and ${lines.length - most} more`];
}
