import { usage } from './errors.js';
import { describeValue, normalizeInput } from './user-input.js';

/** By group. A group of weight 0 ends with no slots. */
export type Weights = ReadonlyMap<number, number>;

const MAX_WEIGHT = 1_000_000;

export function parseWeight(text: string): number {
  const value = normalizeInput(text);
  if (/^(\d+|\d*\.\d{1,3})$/.test(value) && Number(value) <= MAX_WEIGHT) return Number(value);
  const rule = `a weight is a number from 0 to ${MAX_WEIGHT} with up to 3 decimals`;
  throw usage('bad-weight', `${rule}, not ${describeValue(value)}`);
}

/** The groups with a weight above 0, in order of id. Weights are in thousandths, so that shares of slots are exact. */
export function weightedGroups(weights: Weights): { group: number; weight: number }[] {
  return [...weights]
    .map(([group, weight]) => ({ group, weight: Math.round(weight * 1000) }))
    .filter(({ weight }) => weight > 0)
    .sort((a, b) => a.group - b.group);
}
