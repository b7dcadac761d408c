/**
 * Codis's records, checked and put in the form that Go writes: its order of fields, absent or null fields at their
 * zero value, and empty optional fields left out. Unknown fields keep their place. Each `to…` function serves both
 * reading and writing, and throws a plain error that names the field.
 */
import * as v from 'valibot';
import { isJsonObject } from './codis-json.js';
import { formatSlots, parseSlots, SLOT_COUNT } from './slots.js';
import { MAX_GROUP_ID, SLOT_STATES } from './topology.js';
import type { Cutover, Group, Journal, Proxy, Sentinels, Slot } from './topology.js';

const JOURNAL_VERSION = 1;
/** Release 1.0 changes nothing in a product whose journal it cannot read, so it cannot reopen the old data. */
const CUTOVER_JOURNAL_VERSION = 2;

/** Begins the reason why a node of a later release cannot be read. */
export const NEWER_FORMAT = 'a newer codis-admin wrote it';

interface Field {
  /** Checks a value and gives its stored form. `name` is the path to it. */
  readonly read: (value: unknown, name: string) => unknown;
  /** Stands in for an absent or null value. */
  readonly zero: unknown;
  readonly omitEmpty?: boolean;
}

function scalar(schema: v.GenericSchema, expected: string, zero: unknown): Field {
  return { zero, read: (value, name) => (v.is(schema, value) ? value : mismatch(name, expected)) };
}

function mismatch(name: string, expected: string): never {
  throw new Error(`${name || 'the record'} must be ${expected}`);
}

function wholeNumber(least: number, most: number): Field {
  const schema = v.pipe(v.number(), v.integer(), v.minValue(least), v.maxValue(most));
  return scalar(schema, `a whole number from ${least} to ${most}`, 0);
}

function oneOf(states: readonly string[]): Field {
  return scalar(v.picklist(['', ...states]), `one of ${states.join(', ')}`, '');
}

function optional(field: Field): Field {
  return { ...field, omitEmpty: true };
}

function absentOr(field: Field): Field {
  return {
    zero: undefined,
    omitEmpty: true,
    read: (value, name) => (value === undefined ? value : field.read(value, name)),
  };
}

function listOf(item: Field): Field {
  return {
    zero: [],
    read: (value, name) =>
      Array.isArray(value)
        ? value.map((each, index) => item.read(each, `${name}[${index}]`))
        : mismatch(name, 'a list'),
  };
}

function struct(fields: Readonly<Record<string, Field>>): Field {
  const layout = Object.entries(fields);
  function read(value: unknown, name: string): Record<string, unknown> {
    if (!isJsonObject(value)) return mismatch(name, 'an object');
    const known: [string, unknown][] = [];
    for (const [key, field] of layout) {
      const stored = field.read(value[key] ?? field.zero, name === '' ? key : `${name}.${key}`);
      const empty = stored === field.zero || (Array.isArray(stored) && stored.length === 0);
      if (!(empty && field.omitEmpty)) known.push([key, stored]);
    }
    if (Object.keys(value).every((key) => Object.hasOwn(fields, key))) return Object.fromEntries(known);
    // Known fields take, in Go's order, the places that known fields had.
    const entries = Object.entries(value).flatMap((entry) =>
      Object.hasOwn(fields, entry[0]) ? known.splice(0, 1) : [entry],
    );
    return Object.fromEntries([...entries, ...known]);
  }
  return { zero: {}, read };
}

const TEXT = scalar(v.string(), 'a string', '');
const FLAG = scalar(v.boolean(), 'true or false', false);
const INTEGER = scalar(v.pipe(v.number(), v.safeInteger()), 'a whole number', 0);
const GROUP_ID = wholeNumber(1, MAX_GROUP_ID);
const GROUP_ID_OR_NONE = wholeNumber(0, MAX_GROUP_ID);
const ADDRESS = scalar(v.pipe(v.string(), v.nonEmpty()), 'an address', '');
/** A proxy's token becomes part of a node's name, so its characters are restricted. */
const TOKEN = scalar(v.pipe(v.string(), v.regex(/^[\w.-]{1,200}$/)), 'letters and digits', '');

const SLOT = struct({
  id: wholeNumber(0, SLOT_COUNT - 1),
  group_id: GROUP_ID_OR_NONE,
  action: struct({
    index: optional(INTEGER),
    state: optional(oneOf(SLOT_STATES)),
    target_id: optional(GROUP_ID_OR_NONE),
    return_trip: optional(FLAG),
    lost: optional(TEXT),
    disputed: optional(FLAG),
    receipt: optional(TEXT),
  }),
});

const GROUP = struct({
  id: GROUP_ID,
  servers: listOf(
    struct({
      server: ADDRESS,
      datacenter: TEXT,
      action: struct({ index: optional(INTEGER), state: optional(TEXT) }),
      replica_group: FLAG,
    }),
  ),
  promoting: struct({ index: optional(INTEGER), state: optional(oneOf(['preparing', 'prepared', 'finished'])) }),
  out_of_sync: FLAG,
});

const PROXY = struct({
  id: INTEGER,
  token: TOKEN,
  start_time: TEXT,
  admin_addr: TEXT,
  proto_type: TEXT,
  proxy_addr: TEXT,
  jodis_path: optional(TEXT),
  product_name: TEXT,
  pid: INTEGER,
  pwd: TEXT,
  sys: TEXT,
  hostname: TEXT,
  datacenter: TEXT,
});

const SENTINELS = struct({ servers: optional(listOf(ADDRESS)), out_of_sync: FLAG });

const TARGET_STATE = struct({
  masters: listOf(struct({ address: ADDRESS, replid: TEXT, evicted_keys: absentOr(INTEGER) })),
  marks: listOf(struct({ database: INTEGER, hash_slot: wholeNumber(0, 16_383), mark: INTEGER })),
});

const CUTOVER = struct({
  target: ADDRESS,
  switched_at: TEXT,
  forward: absentOr(struct({ group: GROUP_ID, address: ADDRESS })),
  owners: listOf(struct({ group: GROUP_ID, slots: TEXT })),
  unfinished: optional(FLAG),
  unconfirmed: absentOr(TARGET_STATE),
  user: optional(TEXT),
  database: absentOr(INTEGER),
  copied_strays: optional(FLAG),
  receipt: absentOr(
    struct({
      field: TEXT,
      id: TEXT,
      tags: listOf(INTEGER),
      databases: listOf(INTEGER),
      evicted: optional(listOf(struct({ server: TEXT, keys: INTEGER }))),
      shared: optional(FLAG),
    }),
  ),
  copy_back: absentOr(
    struct({
      match: optional(listOf(TEXT)),
      complete: optional(FLAG),
      unconfirmed: absentOr(TARGET_STATE),
      loss: absentOr(struct({ code: TEXT, message: TEXT })),
    }),
  ),
  undone: optional(FLAG),
});

const JOURNAL = struct({
  version: wholeNumber(JOURNAL_VERSION, CUTOVER_JOURNAL_VERSION),
  copies: listOf(
    struct({
      source: GROUP_ID,
      target: GROUP_ID,
      slots: TEXT,
      return_trip: optional(FLAG),
      receipt: optional(TEXT),
      handed_over: optional(TEXT),
      disputed: optional(TEXT),
      source_runs: optional(listOf(struct({ run_id: TEXT, flushes: INTEGER }))),
    }),
  ),
  drained: listOf(GROUP_ID),
  cutover: absentOr(CUTOVER),
});

export function toSlot(value: unknown, name = ''): Slot {
  return SLOT.read(value, name) as Slot;
}

export function toGroup(value: unknown, name = ''): Group {
  return GROUP.read(value, name) as Group;
}

export function toProxy(value: unknown, name = ''): Proxy {
  return PROXY.read(value, name) as Proxy;
}

export function toSentinels(value: unknown, name = ''): Sentinels {
  return SENTINELS.read(value, name) as Sentinels;
}

/** The journal with its slots as ranges, such as `0-511`. */
export interface StoredJournal {
  readonly version: number;
  readonly copies: readonly { readonly source: number; readonly target: number; readonly slots: string }[];
  readonly drained: readonly number[];
  readonly cutover?: Omit<Cutover, 'owners'> & {
    readonly owners: readonly { readonly group: number; readonly slots: string }[];
  };
}

export function fromStoredJournal(value: unknown, name = ''): Journal {
  if (isJsonObject(value) && typeof value.version === 'number' && value.version > CUTOVER_JOURNAL_VERSION) {
    throw new Error(`${NEWER_FORMAT}, in format ${value.version}: upgrade codis-admin`);
  }
  const { cutover, ...stored } = JOURNAL.read(value, name) as StoredJournal;
  if (stored.version === CUTOVER_JOURNAL_VERSION && cutover === undefined) mismatch('cutover', 'present in format 2');
  return {
    ...stored,
    version: JOURNAL_VERSION,
    copies: withParsedSlots(stored.copies),
    ...(cutover && { cutover: { ...cutover, owners: withParsedSlots(cutover.owners) } }),
  };
}

/** Undefined when there is nothing to keep. */
export function toStoredJournal({ cutover, ...journal }: Journal): StoredJournal | undefined {
  const copies = withFormattedSlots(journal.copies);
  if (copies.length === 0 && journal.drained.length === 0 && cutover === undefined) return undefined;
  const switched = cutover && {
    version: CUTOVER_JOURNAL_VERSION,
    cutover: { ...cutover, owners: withFormattedSlots(cutover.owners) },
  };
  return JOURNAL.read({ ...journal, copies, ...switched }, '') as StoredJournal;
}

type WithSlots<Entry, Slots> = Omit<Entry, 'slots'> & { readonly slots: Slots };

/** No slot is in two entries, so a longer list is refused before its ranges take up memory. */
function withParsedSlots<Entry extends { readonly slots: string }>(
  entries: readonly Entry[],
): WithSlots<Entry, number[]>[] {
  if (entries.length > SLOT_COUNT) throw new Error(`the journal has more entries than there are slots`);
  return entries.map((entry) => ({ ...entry, slots: parseSlots(entry.slots) }));
}

function withFormattedSlots<Entry extends { readonly slots: readonly number[] }>(
  entries: readonly Entry[],
): WithSlots<Entry, string>[] {
  return entries
    .filter(({ slots }) => slots.length > 0)
    .map((entry) => ({ ...entry, slots: formatSlots(entry.slots) }));
}
