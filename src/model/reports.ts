/** The reports of `key`, `slots`, `proxy stats`, `config rebuild` and dry runs, as their JSON documents have them. */
import type { KeyFields } from './keys.js';
import type { UnfinishedSlot } from './moves.js';

/** A server or proxy whose figures are missing from a report. */
export interface Unanswered {
  /** A server or proxy that is missing from the figures. For the whole picture, check that there is none. */
  readonly address: string;
  readonly message: string;
}

export interface SurveyedServer {
  readonly address: string;
  readonly group: number;
  readonly role: 'master' | 'replica';
}

export interface SlotUsage {
  readonly slot: number;
  /** The recorded owner, which during a move is the source. */
  readonly group: number | null;
  readonly state: 'online' | 'unassigned' | UnfinishedSlot['state'];
  readonly target: number | null;
  /** Null when not counted, or when a server that holds some did not answer. */
  readonly keys: number | null;
  /** An estimate; null unless asked for. */
  readonly bytes: number | null;
}

export interface KeyLocation extends KeyFields {
  readonly slot: number;
  /** Null without a coordinator, and for an unassigned slot. */
  readonly group: number | null;
  readonly server: string | null;
  readonly move?: Pick<UnfinishedSlot, 'source' | 'target' | 'state'>;
}

export interface BigKey extends KeyFields {
  /** `string`, `list`, `set`, `zset`, `hash` or `stream`. */
  readonly type: string;
  /** Bytes of a string; elements of anything else. */
  readonly length: number;
  /** Estimated memory. */
  readonly bytes: number;
  /** Null for a key that never expires. */
  readonly ttlMs: number | null;
  readonly database: number;
  readonly slot: number;
  readonly group: number;
}

export interface BigKeyReport {
  /** The largest of each type, largest first. */
  readonly keys: readonly BigKey[];
  readonly types: readonly { readonly type: string; readonly keys: number; readonly bytes: number }[];
  readonly servers: readonly SurveyedServer[];
  readonly unanswered: readonly Unanswered[];
}

/** The keys and memory under one prefix, scaled up from a sample. */
export interface PrefixUsage {
  /** With its last separator; empty for the keys that have none. Quoted if it is not UTF-8. */
  readonly prefix: string;
  readonly prefixHex: string;
  readonly keys: number;
  readonly bytes: number;
  /** The share of its keys that never expire, from 0 to 1. */
  readonly withoutTtl: number;
  readonly keysWithoutTtl: number;
  /** Keys by type, most first. */
  readonly types: Readonly<Record<string, number>>;
  readonly sampled: number;
  /** The margin of error of `keys`, at 95% confidence. */
  readonly keysError: number;
  /** The margin of error of `bytes`, at 95% confidence. */
  readonly bytesError: number;
}

export interface PrefixReport {
  /** The prefixes with the most memory, most first. */
  readonly prefixes: readonly PrefixUsage[];
  /** The prefixes that are not shown, taken together. */
  readonly others: { readonly prefixes: number; readonly keys: number; readonly bytes: number };
  readonly keys: number;
  readonly bytes: number;
  /** The size of the sample. `keys` and `bytes` are totals. */
  readonly sampled: number;
  /** The sample covered every key. */
  readonly exact: boolean;
  /** The memory of the keys by the servers' own count. Null for some of the slots. */
  readonly serverBytes: number | null;
  /** What `bytes` leaves of `serverBytes`. */
  readonly unexplainedBytes: number | null;
  readonly servers: readonly SurveyedServer[];
  readonly unanswered: readonly Unanswered[];
}

export interface HotSlot {
  readonly slot: number;
  readonly group: number;
  readonly hits: number;
  /** The share of all hits, from 0 to 1. */
  readonly share: number;
}

export interface HotKey extends KeyFields, HotSlot {
  readonly database: number;
  /** The most hits that `hits` can be short of. */
  readonly uncounted: number;
  /** Hits by command, most first. */
  readonly commands: Readonly<Record<string, number>>;
}

export interface HotKeyReport {
  readonly keys: readonly HotKey[];
  readonly slots: readonly HotSlot[];
  /** A hit is one key in one request. */
  readonly hits: number;
  /** All that the servers reported, with or without a key. */
  readonly commandsSeen: number;
  readonly elapsedMs: number;
  readonly stoppedBy: 'duration' | 'max-commands';
  readonly servers: readonly SurveyedServer[];
  readonly unanswered: readonly Unanswered[];
}

export interface CallTotals {
  readonly calls: number;
  /** Requests that the proxy could not get answered. */
  readonly failures: number;
  /** Replies that were errors. */
  readonly errors: number;
  readonly meanMicroseconds: number | null;
}

export interface ProxyTraffic extends CallTotals {
  readonly id: number;
  readonly adminAddress: string;
  readonly state: 'online' | 'offline';
  readonly clients: number;
  readonly opsPerSecond: number;
}

export interface TrafficReport {
  readonly commands: readonly (CallTotals & { readonly command: string })[];
  readonly proxies: readonly ProxyTraffic[];
  /** Null without `--duration`, when the figures run from each proxy's start. */
  readonly durationMs: number | null;
  readonly unanswered: readonly Unanswered[];
}

/**
 * A stray is a key on a group that does not serve its slot, so no client sees it. This is how it compares with the
 * owner's key: an equal one has the same value and expiry.
 */
export type StrayState = 'absent' | 'equal' | 'conflicting';

export type StrayCounts = Record<StrayState, number>;

export interface Stray extends KeyFields {
  readonly state: StrayState;
  readonly database: number;
  readonly slot: number;
  /** The group that holds it. */
  readonly group: number;
  /** The group that serves its slot; null if none does. */
  readonly owner: number | null;
}

/** The strays that one group holds of one owner's slots. */
export interface StrayTally extends Readonly<StrayCounts> {
  readonly group: number;
  readonly server: string;
  readonly owner: number | null;
  /** As ranges. */
  readonly slots: string;
}

/** Also the JSON document of `key strays`. */
export interface StrayReport extends Readonly<StrayCounts> {
  readonly total: number;
  /** The stray keys, up to `--limit` of each state. */
  readonly strays: readonly Stray[];
  readonly groups: readonly StrayTally[];
  readonly unanswered: readonly Unanswered[];
}

export type StrayAction = 'return' | 'drop';

export interface StrayCleanup {
  /** Keys stored on their owner. */
  returned: number;
  /** Strays deleted, those that were returned among them. */
  deleted: number;
  /** Keys that the owners evicted meanwhile. Only under `--allow-eviction`. */
  evicted?: number;
}

/**
 * Why `config rebuild` could not be sure of a slot's owner:
 * - `empty`: no proxy routes the slot, and no server has a key of it.
 * - `claimed-twice`: more than one group has keys of it, or one that the proxies do not use has.
 * - `proxies-disagree`: the proxies send it to different groups.
 * - `moving`: it is part-way through a move.
 * - `offline`: the proxies serve other slots, and not this one.
 */
export type Ambiguity = 'empty' | 'claimed-twice' | 'proxies-disagree' | 'moving' | 'offline';

export interface SlotDecision {
  readonly doubt: Ambiguity;
  /** As ranges. */
  readonly slots: string;
  /** The owner; during a move, the source. Null for none. */
  readonly group: number | null;
  /** If the slots are moving. */
  readonly target: number | null;
  /** Completes "because …". */
  readonly reason: string;
  /** Every group that has keys of these slots. */
  readonly holders: readonly { readonly group: number; readonly keys: number }[];
}

export interface GroupMemory {
  readonly group: number;
  /** The master's `used_memory` now. */
  readonly bytesBefore: number;
  /** The master's `used_memory` after the moves. */
  readonly bytesAfter: number;
  /** Null for no limit. */
  readonly maxBytes: number | null;
}

/** What a dry run predicts for its moves: the `estimate` of a JSON document. */
export interface Forecast {
  /** With `bytes`, what would move. */
  readonly keys: number;
  readonly bytes: number;
  /** How many of the keys were measured one by one. The rest were taken to be like them. */
  readonly keysMeasured: number;
  readonly waves: number;
  /** With `waves`, at the given pace. */
  readonly durationMs: number;
  readonly groups: readonly GroupMemory[];
  /** The largest of the keys that were measured, largest first. */
  readonly biggestKeys: readonly BigKey[];
  /** How the figures were arrived at, in sentences. */
  readonly basis: readonly string[];
}

export interface SettingValue {
  readonly server: string;
  readonly group: number;
  readonly role: 'master' | 'replica';
  /** Null where the server has no such setting. A password is hidden. */
  readonly value: string | null;
  /** From the value that most servers have. */
  readonly differs: boolean;
}

export interface SettingsReport {
  /** Each has the same servers, in the same order. */
  readonly settings: readonly {
    readonly name: string;
    readonly differs: boolean;
    readonly values: readonly SettingValue[];
  }[];
  readonly unanswered: readonly Unanswered[];
}

export interface SlowCommand {
  readonly at: string;
  readonly server: string;
  readonly group: number;
  readonly ms: number;
  /** Quoted, cut short, and without passwords. */
  readonly command: string;
}

export interface SlowlogReport {
  readonly entries: readonly SlowCommand[];
  readonly unanswered: readonly Unanswered[];
}

/** What a scan by `key list`, `key delete` or `key expire` has found. */
export interface KeyMatches {
  readonly matched: number;
  readonly examples: readonly (KeyFields & { readonly database: number })[];
  /** Keys that match and were left out, since they are on a group that does not own their slot. */
  readonly strays: number;
}
