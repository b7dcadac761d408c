/** Redis's glob, on bytes: `*`, `?`, `[a-c]`, `[^a]`, and `\` before a character that stands for itself. */
import { shellWord } from './shell.js';

/** Which keys a command takes: those that match any `--match`, or all if there is none. */
export class KeyFilter {
  private readonly globs: readonly Glob[];

  constructor(readonly patterns: readonly string[] = []) {
    this.globs = patterns.map(parseGlob);
  }

  /** No name is left out, except perhaps the empty one. */
  get matchesAll(): boolean {
    // Stars around one set take every name that has a byte of the set there, so such sets add up.
    const [first, last] = [new Set<number>(), new Set<number>()];
    for (const glob of this.globs) {
      const [set, other] = glob.filter((part) => part !== STAR);
      if (set === undefined) return true;
      for (const [byte, isTaken] of other === undefined ? set.entries() : []) {
        if (isTaken && glob.at(-1) === STAR) first.add(byte);
        if (isTaken && glob[0] === STAR) last.add(byte);
      }
    }
    return this.globs.length === 0 || first.size === 256 || last.size === 256;
  }

  /** The flags that give this filter, for a suggested command. */
  get flags(): string {
    return this.patterns.map((pattern) => `--match ${shellWord(pattern)}`).join(' ');
  }

  describe(): string {
    return this.patterns.map(shellWord).join(' or ');
  }

  matches(key: Buffer): boolean {
    return this.globs.length === 0 || this.globs.some((glob) => matchGlob(glob, key));
  }
}

const STAR = 'star';
/** Each part is a star, or has a 1 for each byte that it takes. */
type Glob = readonly (Uint8Array | typeof STAR)[];

function parseGlob(pattern: string): Glob {
  const text = Buffer.from(pattern).toString('latin1');
  // As in Redis, a class that is never closed runs to the end, and a range can end in `]`.
  const parts = text.matchAll(/\[(?<not>\^?)(?<members>(?:\\.|[^\]]-.|[^\]])*)\]?|\\?./gs);
  return [...parts].map(({ 0: part, groups = {} }) => {
    if (part === '*') return STAR;
    const set = new Uint8Array(256);
    if (part === '?') return set.fill(1);
    for (const [member] of (groups.members ?? part).matchAll(/\\.|.-.|./gs)) {
      const [first, last] = [member.charCodeAt(member.length === 2 ? 1 : 0), member.charCodeAt(member.length - 1)];
      set.fill(1, Math.min(first, last), Math.max(first, last) + 1);
    }
    return groups.not ? set.map((isTaken) => 1 - isTaken) : set;
  });
}

/** It goes back only to the last star, so no pattern takes exponential time. */
function matchGlob(glob: Glob, key: Buffer): boolean {
  let [part, at, lastStar, starEnd] = [0, 0, -1, 0];
  while (at < key.length) {
    const set = glob[part];
    if (set === STAR) {
      if (part === glob.length - 1) return true;
      lastStar = part++;
      starEnd = at;
    } else if (set?.[key[at] as number] === 1) {
      part++;
      at++;
    } else if (lastStar < 0) {
      return false;
    } else {
      part = lastStar + 1;
      at = ++starEnd;
    }
  }
  while (glob[part] === STAR) part++;
  return part === glob.length;
}
