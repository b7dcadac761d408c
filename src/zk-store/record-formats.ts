/** How run records, requests and history entries are stored. */
import * as v from 'valibot';
import type { Retirement } from '../model/cutover.js';
import type { HistoryEntry } from '../model/history.js';
import type { PostedRequest, RunAnswer, RunRecord } from '../model/run.js';
import { SLOT_COUNT } from '../model/slots.js';

const VERSION = 1;

const count = v.pipe(v.number(), v.minValue(0));
const positive = v.pipe(v.number(), v.integer(), v.minValue(1));
const fields = v.record(v.string(), v.unknown());
const Caller = v.object({ user: v.string(), host: v.string(), command: v.string(), reason: v.nullable(v.string()) });

const Progress = v.pipe(
  v.object({
    phase: v.picklist(['copy', 'move', 'clean', 'follow', 'verify', 'done']),
    percent: v.optional(v.pipe(count, v.maxValue(100))),
    slotsDone: count,
    slotsTotal: count,
    keysDone: count,
    keysTotal: count,
    keysCompared: v.nullish(count, null),
    keysPurged: v.nullish(count, null),
    elapsedMs: count,
    keysPerSecond: count,
    remainingMs: v.nullable(count),
    waiting: v.nullable(v.picklist(['paused', 'between-waves', 'lending'])),
  }),
  // Earlier releases stored no percent.
  v.transform((stored) => {
    const bySlots = Math.min(99, Math.floor((100 * stored.slotsDone) / Math.max(1, stored.slotsTotal)));
    return { ...stored, percent: stored.percent ?? bySlots };
  }),
);

export const Run: v.GenericSchema<unknown, RunRecord> = v.object({
  ...Caller.entries,
  id: v.pipe(v.string(), v.regex(/^[\w-]+$/)),
  kind: v.picklist(['move', 'dashboard-move', 'cutover']),
  state: v.picklist(['running', 'paused', 'stopped', 'interrupted']),
  pid: v.number(),
  startedAt: v.string(),
  updatedAt: v.string(),
  pace: v.partial(
    v.object({
      batch: positive,
      pauseMs: count,
      rate: positive,
      parallel: positive,
      method: v.picklist(['auto', 'copy', 'sync', 'semi-async']),
      maxLatencyMs: count,
      allowEviction: v.boolean(),
      allowCrossSlot: v.boolean(),
    }),
  ),
  progress: Progress,
  moves: v.array(v.object({ source: count, target: count, slots: v.array(v.pipe(count, v.ltValue(SLOT_COUNT))) })),
  lending: v.boolean(),
  heldBy: v.nullable(Caller),
  detail: fields,
});

const PaceChange = v.object({
  rate: v.nullish(positive),
  batch: v.nullish(positive),
  pauseMs: v.nullish(count),
  maxLatencyMs: v.nullish(count),
});

export const Request: v.GenericSchema<unknown, PostedRequest> = v.object({
  id: v.pipe(v.string(), v.regex(/^[\w-]+$/)),
  run: v.string(),
  by: Caller,
  request: v.variant('action', [
    v.object({ action: v.picklist(['pause', 'resume', 'stop', 'lend']) }),
    v.object({ action: v.literal('pace'), pace: PaceChange }),
    v.object({ action: v.literal('other'), name: v.string(), args: fields }),
  ]),
});

export const Answer: v.GenericSchema<unknown, RunAnswer> = v.object({
  result: v.optional(v.unknown()),
  error: v.optional(
    v.object({
      kind: v.picklist(['failed', 'usage', 'refused', 'locked', 'interrupted']),
      code: v.string(),
      message: v.string(),
      hint: v.optional(v.string()),
    }),
  ),
});

export const Entry: v.GenericSchema<unknown, HistoryEntry> = v.object({
  at: v.pipe(v.string(), v.isoTimestamp()),
  ...Caller.entries,
  changes: v.array(v.string()),
  exitCode: v.nullable(v.number()),
  elapsedMs: v.nullable(count),
  error: v.nullable(v.string()),
});

export const Retired: v.GenericSchema<unknown, Retirement> = v.object({
  target: v.string(),
  switchedAt: v.string(),
  servers: v.array(v.string()),
});

const Versioned = v.pipe(v.string(), v.parseJson(), v.looseObject({ version: v.literal(VERSION) }));

export function encode(record: object): Buffer {
  return Buffer.from(JSON.stringify({ version: VERSION, ...record }));
}

/** Nothing for a node that is damaged or of a later version: none of these may stand in the way of a repair. */
export function decode<T>(format: v.GenericSchema<unknown, T>, data: Buffer | undefined): T[] {
  const stored = v.safeParse(Versioned, data?.toString());
  const record = stored.success ? v.safeParse(format, stored.output) : undefined;
  return record?.success ? [record.output] : [];
}
