/**
 * The only commands that the page can run. A request picks one and fills in its values; every flag is written here, and
 * none of them forces or discards anything.
 */
import { normalizeAddress } from '../model/address.js';
import { usage } from '../model/errors.js';
import { FINDING_CODES } from '../model/finding-codes.js';
import type { ActionFields, ActionName, FieldName } from '../model/page-actions.js';
import type { MoveAction } from '../model/page.js';
import { parseDuration, parseWholeNumber } from '../model/quantities.js';
import { isSlotMove } from '../model/run.js';
import type { MoveStatus, RunKind } from '../model/run.js';
import { formatSlots, parseSlots, SLOT_COUNT } from '../model/slots.js';
import { parseGroupId } from '../model/topology.js';
import { normalizeInput, parseChoice } from '../model/user-input.js';

interface Field {
  /** Absent for an argument. */
  readonly flag?: string;
  readonly optional?: true;
  /** Throws unless the text is a value of this field. */
  readonly parse: (text: string) => string | number;
}

interface Line<Name extends ActionName> {
  readonly words: readonly string[];
  readonly fields: Readonly<Record<ActionFields[Name], Field>>;
}

const MAX_TEXT_CHARACTERS = 200;

const GROUP: Field = { parse: parseGroupId };
const ADDRESS: Field = { parse: normalizeAddress };
const PACE = {
  rate: { flag: '--rate', optional: true, parse: (text) => parseWholeNumber(text, 'the rate', 1) },
  maxLatency: { flag: '--max-latency', optional: true, parse: checkedDuration },
} satisfies Record<string, Field>;

const LINES: { readonly [Name in ActionName]: Line<Name> } = {
  'move-pause': { words: ['move', 'pause'], fields: {} },
  'move-resume': { words: ['move', 'resume'], fields: {} },
  'move-stop': { words: ['move', 'stop'], fields: {} },
  'move-pace': {
    words: ['move', 'pace'],
    fields: {
      rate: orNone(PACE.rate),
      maxLatency: orNone(PACE.maxLatency),
      batch: orNone({ flag: '--batch', parse: (text) => parseWholeNumber(text, 'the size of a wave', 1, SLOT_COUNT) }),
      pause: orNone({ flag: '--pause', parse: checkedDuration }),
    },
  },
  'slot-migrate': {
    words: ['slot-migrate'],
    fields: {
      slots: { flag: '--slots', parse: (text) => formatSlots(parseSlots(text)) },
      target: { ...GROUP, flag: '--target' },
      ...PACE,
    },
  },
  // Only by slots: under traffic, a plan by keys or memory would differ from its preview every time.
  rebalance: { words: ['rebalance'], fields: PACE },
  'group-drain': { words: ['group', 'drain'], fields: { group: GROUP, ...PACE } },
  'group-add': { words: ['group', 'add'], fields: { group: GROUP } },
  'server-add': {
    words: ['server', 'add'],
    fields: {
      address: ADDRESS,
      group: { ...GROUP, flag: '--group' },
      datacenter: { flag: '--datacenter', optional: true, parse: (text) => oneLine(text, 'datacenter') },
    },
  },
  'server-promote': { words: ['server', 'promote'], fields: { address: ADDRESS } },
  'proxy-add': { words: ['proxy', 'add'], fields: { address: ADDRESS } },
  fix: {
    words: ['check', '--fix'],
    fields: { finding: { flag: '--only', parse: (text) => parseChoice(text, FINDING_CODES, 'the finding') } },
  },
};

export const ACTION_NAMES = Object.keys(LINES) as ActionName[];

/** The other kinds of run may delete or overwrite keys, so only the command line lets them go on. */
const READ_ONLY_RUNS: readonly RunKind[] = ['backup', 'key-list'];

export function mayResume(move: Pick<MoveStatus, 'kind' | 'state'>): boolean {
  return move.kind === null || isSlotMove(move) || (move.state === 'paused' && READ_ONLY_RUNS.includes(move.kind));
}

/** Which buttons the page shows. Whether an order can be obeyed is for its command to say. */
export function moveActions(move: Pick<MoveStatus, 'kind' | 'state'>): MoveAction[] {
  const { kind, state } = move;
  if (state === 'none') return [];
  if (state === 'running') return kind === null ? [] : ['move-pause', 'move-pace', 'move-stop'];
  if (!mayResume(move)) return state === 'paused' ? ['move-pace', 'move-stop'] : [];
  return state === 'stopped' ? ['move-resume', 'move-pace'] : ['move-resume', 'move-pace', 'move-stop'];
}

/** The words after `codis-admin`. */
export function lineOf(action: ActionName, values: Readonly<Record<string, string>>): string[] {
  const { words } = LINES[action];
  const fields: Partial<Record<FieldName, Field>> = LINES[action].fields;
  if (Object.keys(values).some((name) => !Object.hasOwn(fields, name))) {
    throw usage('bad-request', `${action} takes ${Object.keys(fields).join(', ') || 'no value'}, and nothing else`);
  }
  const filled = Object.entries(fields).flatMap(([name, { flag, optional, parse }]) => {
    const text = values[name]?.trim() ?? '';
    if (text === '' && optional) return [];
    if (text === '') throw usage('bad-request', `a value for "${name}" is needed`);
    const value = String(parse(text));
    return flag === undefined ? [value] : withValue(flag, value);
  });
  return [...words, ...filled];
}

export function reasonWords(text: string): string[] {
  const reason = oneLine(text, 'reason');
  if (reason === '') throw usage('bad-request', 'a reason is needed, for the history');
  return withValue('--reason', reason);
}

/** A value that could pass for a flag is joined to its own. */
function withValue(flag: string, value: string): string[] {
  return /^[\p{L}\p{N}]/u.test(value) ? [flag, value] : [`${flag}=${value}`];
}

function oneLine(text: string, what: string): string {
  const line = text.replace(/[\s\p{Cc}]+/gu, ' ').trim();
  if (line.length <= MAX_TEXT_CHARACTERS) return line;
  throw usage('bad-request', `the ${what} is longer than ${MAX_TEXT_CHARACTERS} characters`);
}

function checkedDuration(text: string): string {
  parseDuration(text);
  return normalizeInput(text);
}

function orNone({ flag, parse }: Field): Field {
  return { flag, optional: true, parse: (text) => (text.toLowerCase() === 'none' ? 'none' : parse(text)) };
}
