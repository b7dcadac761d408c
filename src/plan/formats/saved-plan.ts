/** The file of `plan --out`: the reviewed changes, and how the metadata must look before and after each. */
import { createHash } from 'node:crypto';
import * as v from 'valibot';
import { normalizeAddress } from '../../model/address.js';
import type { Change } from '../../model/change.js';
import { usage } from '../../model/errors.js';
import type { CodisError } from '../../model/errors.js';
import { formatSlots, parseSlots, SLOT_COUNT } from '../../model/slots.js';
import { MAX_GROUP_ID, parseProductName } from '../../model/topology.js';
import { describeLookAlike } from '../../model/user-input.js';

export interface SavedPlan {
  readonly product: string;
  readonly changes: readonly Change[];
  /** The product's fingerprint at the start, and after each change. */
  readonly fingerprints: readonly string[];
  /** Absent in a plan of the first release, whose checksum it must not alter. */
  readonly origin?: PlanOrigin;
}

interface PlanOrigin {
  readonly savedAt: string;
  /** The run that was changing the product meanwhile. */
  readonly otherRun: string | null;
  /** The product as it was, to say what has changed since. */
  readonly facts: Readonly<Record<string, string>>;
}

const FORMAT = 'codis-admin plan';
const VERSION = 1;
/** A plan may finish a slot's move, assign the slot and move it again. */
const MAX_SLOTS_NAMED = 3 * SLOT_COUNT;

const group = v.pipe(v.number(), v.integer(), v.minValue(1), v.maxValue(MAX_GROUP_ID));
const product = parsedText(parseProductName);
const address = parsedText(normalizeAddress);
const slots = parsedText(parseSlots);
const token = v.string();
const force = v.literal(false);

/** Only what `plan` itself can propose: a file cannot force anything, promote, or take slots offline. */
const CHANGE = v.variant('kind', [
  kind('create-product', { product }),
  kind('add-group', { group }),
  kind('remove-group', { group, force }),
  kind('set-drained', { group, drained: v.boolean() }),
  kind('add-server', { group, server: address, datacenter: v.literal(''), wait: v.literal(true), force }),
  kind('sync-server', { group, server: address, wait: v.literal(true), force }),
  kind('remove-server', { group, server: address, force }),
  kind('assign-slots', { group, slots, force }),
  kind('move-slots', {
    moves: v.array(
      v.pipe(
        v.strictObject({ source: group, target: group, slots }),
        v.check(({ source, target }) => source !== target),
      ),
    ),
  }),
  kind('add-proxy', { address }),
  kind('resync-proxy', { address, token }),
  kind('remove-proxy', { address, token, force }),
  kind('add-sentinel', { address }),
  kind('remove-sentinel', { address, force }),
  kind('resync-sentinels', {}),
]);

const HEADER = v.object({ format: v.literal(FORMAT), version: v.number() });
const origin = v.optional(
  v.object({ savedAt: v.string(), otherRun: v.nullable(v.string()), facts: v.record(v.string(), v.string()) }),
);
const BODY = v.object({
  origin,
  product,
  changes: v.array(CHANGE),
  fingerprints: v.array(v.string()),
  checksum: v.string(),
});

/** No TOML document starts with a brace. */
export function isSavedPlan(text: string): boolean {
  return text.trimStart().startsWith('{');
}

export function formatSavedPlan(plan: SavedPlan): string {
  const document = { format: FORMAT, version: VERSION, ...plan, checksum: checksumOf(plan) };
  const withRanges = (key: string, value: unknown): unknown =>
    key === 'slots' ? formatSlots(value as number[]) : value;
  return `${JSON.stringify(document, withRanges, 2)}\n`;
}

export function parseSavedPlan(text: string, fileName: string): SavedPlan {
  const bad = (what: string): CodisError =>
    usage('bad-plan', `${fileName} ${what}`, { hint: 'save a new one: codis-admin plan FILE --out PLAN' });
  const json = v.safeParse(v.pipe(v.string(), v.parseJson()), text);
  if (!json.success) {
    throw bad(
      `is neither TOML nor valid JSON: ${describeLookAlike(text) ?? 'if it is a saved plan, it may be cut short'}`,
    );
  }
  if (!v.is(HEADER, json.output)) throw bad('is JSON, but not a saved plan');
  const { version } = json.output;
  if (version !== VERSION) throw bad(`is a plan of version ${version}, and only version ${VERSION} can be read`);
  if (namesTooManySlots(json.output)) throw bad(`names each of the ${SLOT_COUNT} slots more often than a plan can`);
  const body = v.safeParse(BODY, json.output, { abortEarly: true });
  if (!body.success) throw bad(`is not a valid plan: ${v.getDotPath(body.issues[0])} is wrong`);
  const { checksum, ...plan } = body.output;
  if (checksum !== checksumOf(plan) || plan.fingerprints.length !== plan.changes.length + 1) {
    throw bad('was edited after it was saved');
  }
  return plan;
}

/** Asked before the ranges are expanded, which could take all memory. */
function namesTooManySlots(document: object): boolean {
  const listIn = (value: unknown, key: string): unknown[] => {
    const list = (value as Record<string, unknown> | null)?.[key];
    return Array.isArray(list) ? list : [];
  };
  let named = 0;
  for (const entry of listIn(document, 'changes').flatMap((change) => [change, ...listIn(change, 'moves')])) {
    const ranges = v.safeParse(slots, (entry as { slots?: unknown } | null)?.slots);
    if (ranges.success && (named += ranges.output.length) > MAX_SLOTS_NAMED) return true;
  }
  return false;
}

export function digest(value: unknown): string {
  return createHash('sha256').update(JSON.stringify(value)).digest('hex').slice(0, 32);
}

/** Catches an accidental edit, whatever the spacing or the order of keys. It is no signature. */
function checksumOf({ product, changes, fingerprints }: SavedPlan): string {
  const sorted = (value: unknown): unknown =>
    typeof value !== 'object' || value === null
      ? value
      : Object.entries(value)
          .sort(([a], [b]) => (a < b ? -1 : 1))
          .map(([key, child]) => [key, sorted(child)]);
  return digest([product, sorted(changes), fingerprints]);
}

function kind<const Kind extends Change['kind'], Entries extends v.ObjectEntries>(
  name: Kind,
  entries: Entries,
): v.StrictObjectSchema<{ kind: v.LiteralSchema<Kind, undefined> } & Entries, undefined> {
  return v.strictObject({ kind: v.literal(name), ...entries });
}

function parsedText<T>(parse: (text: string) => T): v.GenericSchema<string, T> {
  return v.pipe(
    v.string(),
    v.rawTransform(({ dataset, addIssue, NEVER }) => {
      try {
        return parse(dataset.value);
      } catch {
        addIssue();
        return NEVER;
      }
    }),
  );
}
