import { resolve } from 'node:path';
import type { Settings } from './settings.js';

/** Quotes untrusted text as one shell word, for a suggested command. */
export function shellWord(text: string): string {
  return /^[\w.:,/@=+-]+$/.test(text) ? text : `'${text.replaceAll("'", `'\\''`)}'`;
}

/** The flags that point a command at this product, whatever the shell's variables and folder. They hold no password. */
export function productFlags({ coordinator, dashboard, product, user }: Settings): string {
  const place = coordinator && {
    [coordinator.kind]: coordinator.kind === 'filesystem' ? resolve(coordinator.address) : coordinator.address,
  };
  return Object.entries({ ...place, dashboard, product, user })
    .flatMap(([name, value]) => (value === undefined ? [] : `--${name} ${shellWord(value)}`))
    .join(' ');
}

/** A command to suggest: command`server sync ${address}`. What is put into it stays one word. */
export function command(parts: TemplateStringsArray, ...words: (string | number)[]): string {
  return `codis-admin ${String.raw({ raw: parts }, ...words.map((word) => shellWord(String(word))))}`;
}
