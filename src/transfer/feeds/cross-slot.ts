/** Notices writes outside the slot by which a proxy routed a command or script. Such a key lives on the wrong group. */
import { isOwnKey } from '../../model/own-keys.js';
import { slotOfKey } from '../../model/slots.js';
import type { KeyWrite, Words } from './feed.js';

/** Where a proxy finds the key to route by, in the commands that can write another. It splits MSET and DEL itself. */
const ROUTED_BY = new Map([
  ...'RPOPLPUSH LMOVE SMOVE COPY SORT GEORADIUS GEORADIUSBYMEMBER'.split(' ').map((name) => [name, 1] as const),
  ...'ZINTERSTORE ZUNIONSTORE'.split(' ').map((name) => [name, 3] as const),
]);
const SCRIPT_ROUTED_BY = 3;
const NO_KEY = Buffer.alloc(0);
const MOST_UNDECIDED = 1000;

export class CrossSlotWrites {
  /** The keys of the open transaction. A proxy passes on no MULTI, so these are the effects of a script. */
  private transaction: Buffer[] | undefined;
  /** Undeclared keys that were written just before a script ended. */
  private undecided: Buffer[][] = [];
  private hasHiddenWrites = false;

  constructor(private readonly report: (keys: Buffer[]) => void) {}

  begin(): void {
    this.transaction = [];
  }

  commit(): void {
    const keys = this.transaction ?? [];
    this.transaction = undefined;
    // The key that it was routed by is not in the stream, but it cannot have been in two slots.
    if (keys[0] !== undefined) this.check(keys[0], keys, this.report);
  }

  /** For each write of a client's command. An expiry is none. */
  written(name: string, words: Words, { key }: KeyWrite): void {
    if (this.transaction !== undefined) return void this.transaction.push(key);
    const routedBy = words[ROUTED_BY.get(name) ?? -1];
    if (routedBy !== undefined && routedBy !== key) this.check(routedBy, [key], this.report);
  }

  /** For a script whose text was replicated, with the keys that were written since the command before it. */
  script(words: Words, written: readonly Buffer[]): void {
    const declared = declaredKeys(words);
    this.check(words[SCRIPT_ROUTED_BY] ?? NO_KEY, written, (keys) => {
      if (keys.slice(1).some((key) => declared.some((each) => each.equals(key)))) this.report(keys);
      else if (this.undecided.length < MOST_UNDECIDED) this.undecided.push(keys);
    });
  }

  /** Some script hides its writes from replicas, and so those before another script need not be that one's. */
  foundHiddenWrite(): void {
    this.hasHiddenWrites = true;
  }

  /** Call it at each barrier. */
  decide(): void {
    for (const keys of this.undecided.splice(0)) if (!this.hasHiddenWrites) this.report(keys);
  }

  get isUndecided(): boolean {
    return this.undecided.length > 0;
  }

  private check(routedBy: Buffer, written: readonly Buffer[], found: (keys: Buffer[]) => void): void {
    const slot = slotOfKey(routedBy);
    const others = written.filter((key) => slotOfKey(key) !== slot && !isOwnKey(key));
    if (others.length === 0 || isOwnKey(routedBy)) return;
    const names = new Set([routedBy, ...others].map((key) => key.toString('latin1')));
    found([...names].map((name) => Buffer.from(name, 'latin1')));
  }
}

export function declaredKeys(script: Words): Words {
  return script.slice(3, 3 + Number(script[2]));
}
