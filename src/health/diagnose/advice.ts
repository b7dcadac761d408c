import type { Finding } from '../../model/finding.js';
import type { Silence } from '../../model/observation.js';
import { shellWord } from '../../model/shell.js';

/** A command to suggest: command`server sync ${address}`. What is put into it stays one word. */
export function command(parts: TemplateStringsArray, ...words: (string | number)[]): string {
  return `codis-admin ${String.raw({ raw: parts }, ...words.map((word) => shellWord(String(word))))}`;
}

/**
 * For a server that has keys and does not copy its group's master. Nothing on it tells whether they are older than the
 * master's or the only copy of the newest writes, so no hint names a command that would erase them.
 */
export function keepKeysHint(address: string): string {
  const remove = command`server remove ${address}`;
  return `it may have the newest writes, which a sync would erase, so compare first; to take it out of the group with its keys: ${remove}`;
}

/** The finding for a component that did not answer. One that refuses the password is not dead, and is mended otherwise. */
export function silenceFinding(silence: Silence, ifDead: Omit<Finding, 'severity' | 'message'>): Finding {
  const finding: Finding = { ...ifDead, severity: 'problem', message: silence.error };
  if (silence.state === 'unreachable') return finding;
  return {
    ...finding,
    code: 'auth-failed',
    hint: "codis-admin check --auth PASSWORD, with the product's product_auth",
  };
}
