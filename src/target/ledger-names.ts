/** The names of a ledger's sets on the target: one for each hash slot, in that slot. */
import { OWN_KEY_PREFIX } from '../model/keys.js';
import type { Sharding } from './hash-slots.js';

export const LEDGER_PREFIX = `${OWN_KEY_PREFIX}cutover:`;

export function ledgerSetName(sharding: Sharding, owner: string, hashSlot: number): Buffer {
  return Buffer.from(`${LEDGER_PREFIX}{${sharding.tagOf(hashSlot)}}:${owner}`);
}

/** Two sites may have products of one name. No product's name has an `@`. */
export function withSite(product: string, site: string): string {
  return `${product}@${site}`;
}

/** As versions before 2.0 named a ledger's owner. */
export function withoutSite(owner: string): string {
  return owner.replace(/@\w+$/, '');
}
