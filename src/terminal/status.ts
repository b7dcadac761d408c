/** The screen of `status`. */
import type { LockStatus } from '../model/lock-owner.js';
import { counted, formatDuration } from '../model/quantities.js';
import { isSlotMove, runTitle } from '../model/run.js';
import { parseSlots, SLOT_COUNT } from '../model/slots.js';
import type { Status } from '../model/status.js';
import { coordinatorLines, countFindings, messageLines, severityLabel } from './check.js';
import { truncate, truncateRanges, wrap } from './layout.js';
import { printable } from './printable.js';
import { moveLine } from './progress.js';
import { table } from './screen.js';
import type { Cell, Screen } from './screen.js';
import { compact, groupRows, mapLines } from './status-groups.js';

const MAX_FINDINGS = 4;
const MAX_MOVES = 6;
/** The most proxies to list in a window, so that dozens of them do not push the groups out. */
const MAX_PROXIES = 6;
const MIN_GROUP_LINES = 4;

/** With a height, the healthy groups and proxies that do not fit are left out. */
export function statusView(screen: Screen, status: Status, height = Infinity): string {
  const above = [...verdictLines(screen, status), ...findingLines(screen, status), '', ...mapLines(screen, status)];
  const moves = section(moveLines(screen, status));
  const groups = groupBlocks(screen, status);
  const below = (mostProxies: number): string[] => [
    ...section(proxyLines(screen, status, mostProxies)),
    '',
    ...sentinelLines(screen, status),
    ...coordinatorLines(screen, status.coordinator),
    ...(status.slots.locked
      ? labelled(
          screen,
          'LOCKED SLOTS',
          [screen.style.red(truncateRanges(status.slots.locked, screen.width - 14))],
          ' ',
        )
      : []),
    ...labelled(screen, 'LOCK', lockWords(screen, status.lock), ' '),
  ];
  const room = (rest: readonly string[]): number => height - above.length - moves.length - rest.length - 1;
  const all = below(Infinity);
  const rest = room(all) >= groups(Infinity).length ? all : below(MAX_PROXIES);
  return [...above, ...moves, ...section(groups(Math.max(MIN_GROUP_LINES, room(rest)))), ...rest].join('\n');
}

/** All that is known while the coordinator has no quorum. */
export function noQuorumView(screen: Screen, status: Pick<Status, 'product' | 'findings' | 'coordinator'>): string {
  const { style } = screen;
  const verdict = `${style.bold(printable(status.product))} is ${style.red.bold('degraded')}: its metadata cannot be read`;
  return [verdict, ...findingLines(screen, status), '', ...coordinatorLines(screen, status.coordinator)].join('\n');
}

function verdictLines({ style, width }: Screen, { product, verdict, findings, slots, keys, groups }: Status): string[] {
  const paint = { healthy: style.green, busy: style.yellow, degraded: style.red }[verdict];
  const facts = [
    countFindings(findings.filter(({ running }) => !running)),
    slots.moving > 0 && `${counted(slots.moving, 'slot')} in a move`,
    `${slots.assigned === SLOT_COUNT ? SLOT_COUNT : `${slots.assigned} of ${SLOT_COUNT}`} slots on ${counted(groups.length, 'group')}`,
    keys !== null && counted(keys, 'key'),
  ].filter((fact) => fact);
  const start = `${printable(product)} is ${verdict}: `;
  const rest = truncate(facts.join(', '), Math.max(1, width - start.length));
  return [`${style.bold(printable(product))} is ${paint.bold(verdict)}: ${rest}`];
}

function findingLines(screen: Screen, status: Pick<Status, 'findings'>): string[] {
  // The table of moves says more of a move that is running.
  const findings = status.findings.filter(({ code, running }) => !(running && code === 'move-unfinished'));
  if (findings.length === 0) return [];
  const indent = ' '.repeat('problem: '.length);
  // A corrupt node is always named: it is why the rest of the screen may be wrong.
  const shown = findings.filter(({ code }, index) => index < MAX_FINDINGS || code === 'corrupt-node').slice(0, 20);
  const lines = shown.flatMap((finding) =>
    messageLines(finding, screen.width - indent.length).map(
      (line, index) => (index === 0 ? `${severityLabel(screen, finding)}: ` : indent) + line,
    ),
  );
  const more = findings.length > shown.length ? `${findings.length - shown.length} more, and ` : '';
  return [...lines, screen.style.dim(`For ${more}what to do: codis-admin check`)];
}

function moveLines(screen: Screen, { moves, move }: Status): string[] {
  // Without a record of the run, the table says all that is known.
  const label = isSlotMove(move) ? 'PROGRESS' : runTitle(move.kind).toUpperCase();
  const progress = move.kind === null ? [] : labelled(screen, label, moveLine(move).split(' '), ' ');
  if (moves.length === 0) return progress;
  const active = moves.toSorted((a, b) => Number(isQueued(a)) - Number(isQueued(b)));
  const rows = active.slice(0, MAX_MOVES).map(({ source, target, slotCount, slotsSwitched, slots, states }): Cell[] => {
    const counts = Object.entries(states).map(([state, ranges]) => `${parseSlots(ranges).length} ${state}`);
    return [
      `${source} > ${target}`,
      slotCount - slotsSwitched,
      truncateRanges(slots, 20),
      truncate(counts.join(', '), screen.width - 48),
    ];
  });
  const lines = table(screen, ['MOVE', 'SLOTS LEFT', 'RANGES', 'STATE'], rows).split('\n');
  return [...lines, ...omittedLine(screen, moves.length - rows.length, 'move', 'moves'), ...progress];
}

function isQueued({ states, slots }: Status['moves'][number]): boolean {
  return states.pending === slots;
}

/** Gives the table in at most so many lines. Groups that are in trouble or in a move are the last to be left out. */
function groupBlocks(screen: Screen, status: Status): (room: number) => string[] {
  if (status.groups.length === 0) return () => ['No groups yet: codis-admin group add 1'];
  const { head, groups } = groupRows(screen, status);
  const troubled = new Set(status.findings.map(({ group }) => group));
  const moving = new Set(status.moves.flatMap(({ source, target }) => [source, target]));
  const byUrgency = status.groups
    .map(({ id }, index) => ({ lines: groups[index] ?? [], urgency: troubled.has(id) ? 2 : Number(moving.has(id)) }))
    .sort((a, b) => b.urgency - a.urgency);
  return (room) => {
    if (groups.flat().length < room) return [head, ...groups.flat()];
    let left = room - 2;
    const kept = new Set(byUrgency.map(({ lines }) => lines).filter((lines) => (left -= lines.length) >= 0));
    const rows = groups.filter((lines) => kept.has(lines)).flat();
    return [head, ...rows, ...omittedLine(screen, groups.length - kept.size, 'group', 'groups')];
  };
}

function proxyLines(screen: Screen, { proxies }: Status, most: number): string[] {
  if (proxies.length === 0) return [];
  const { style } = screen;
  const urgent = proxies.toSorted((a, b) => Number(a.state === 'online') - Number(b.state === 'online')).slice(0, most);
  const longest = Math.max(...proxies.map((proxy) => proxy.adminAddress.length + proxy.proxyAddress.length));
  const both = longest + 36 <= screen.width;
  const figure = (value: number | null): Cell => ({ text: value === null ? '-' : compact(value), right: true });
  const rows = proxies
    .filter((proxy) => urgent.includes(proxy))
    .map(({ id, adminAddress, proxyAddress, state, busy, clients, opsPerSecond }): Cell[] => [
      String(id),
      adminAddress,
      ...(both ? [proxyAddress] : []),
      { text: busy ? 'HELD UP' : STATE_LABELS[state], paint: state === 'online' ? style.green : style.red },
      figure(clients),
      figure(opsPerSecond),
    ]);
  const head = ['PROXY', 'ADMIN', ...(both ? ['SERVES'] : []), 'STATE', 'CLIENTS', 'OPS/S'];
  return [
    ...table(screen, head, rows).split('\n'),
    ...omittedLine(screen, proxies.length - rows.length, 'proxy', 'proxies'),
  ];
}

const STATE_LABELS = { online: 'online', offline: 'OFFLINE', unreachable: 'DEAD', 'wrong-password': 'NO AUTH' };

function sentinelLines(screen: Screen, { sentinels }: Status): string[] {
  const { style } = screen;
  const entries = sentinels.map(
    ({ address, state }) =>
      `${printable(address)} ${state === 'up' ? style.green(state) : style.red(STATE_LABELS[state])}`,
  );
  return labelled(screen, 'SENTINELS', entries, '  ');
}

function lockWords({ style }: Screen, lock: LockStatus | null): string[] {
  if (lock === null) return ['free'];
  const { kind, adminAddress, hostname, pid, ageMs, alive } = lock;
  const holder = {
    dashboard: `the dashboard at ${adminAddress}`,
    'codis-admin': `codis-admin on ${hostname}`,
    unknown: 'an unknown owner',
  }[kind];
  const text = `held by ${holder}${pid === null ? '' : ` (pid ${pid})`}${ageMs === null ? '' : ` for ${formatDuration(ageMs)}`}`;
  return [...printable(text).split(' '), ...(alive === false ? [style.red('DEAD')] : [])];
}

function labelled({ style, width }: Screen, label: string, words: readonly string[], separator: string): string[] {
  const indent = ' '.repeat(label.length + 2);
  return wrap(words, width - indent.length, separator).map(
    (line, index) => (index === 0 ? `${style.bold(label)}  ` : indent) + line,
  );
}

function omittedLine({ style }: Screen, count: number, singular: string, plural: string): string[] {
  return count === 0 ? [] : [style.dim(`… and ${counted(count, `more ${singular}`, `more ${plural}`)}`)];
}

function section(lines: readonly string[]): string[] {
  return lines.length === 0 ? [] : ['', ...lines];
}
