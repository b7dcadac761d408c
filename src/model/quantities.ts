import { usage } from './errors.js';

const MILLISECONDS: Record<string, number> = { ms: 1, s: 1000, m: 60_000, h: 3_600_000 };
/** Timers overflow a little past 24 days. */
export const LONGEST_DURATION_MS = 24 * 24 * 3_600_000;
const BYTE_UNITS = ['B', 'KB', 'MB', 'GB', 'TB'];

/** Reads `500ms`, `1.5s` or `1m30s` as milliseconds. A bare number is seconds, as in Codis's config files. */
export function parseDuration(text: string): number {
  // A space inside a number stays, so that `1 5s` is refused and not read as 15s.
  const compact = text
    .trim()
    .toLowerCase()
    .replace(/\s+/g, ' ')
    .replace(/ (?=[a-z])|(?<=[a-z]) /g, '');
  const spelled = /^[\d.]+$/.test(compact) ? `${compact}s` : compact;
  const parts = [...spelled.matchAll(/(\d+(?:\.\d+)?)(ms|s|m|h)/gy)];
  const total = parts.reduce((sum, [, amount, unit = '']) => sum + Number(amount) * (MILLISECONDS[unit] ?? 0), 0);
  if (parts.length === 0 || parts.map(([part]) => part).join('') !== spelled || total > LONGEST_DURATION_MS) {
    throw usage('bad-duration', `"${text}" is not a duration such as 500ms, 10s or 2m, of at most 24 days`);
  }
  return Math.round(total);
}

export function formatDuration(milliseconds: number): string {
  if (milliseconds < 1000) return `${Math.round(milliseconds)}ms`;
  if (milliseconds < 59_950) return `${Number((milliseconds / 1000).toFixed(1))}s`;
  const seconds = Math.round(milliseconds / 1000);
  if (seconds < 3600) return `${Math.floor(seconds / 60)}m${seconds % 60}s`;
  return `${Math.floor(seconds / 3600)}h${Math.floor((seconds % 3600) / 60)}m`;
}

/** Reads `32mb` as bytes, in powers of 1024. */
export function parseBytes(text: string): number {
  const [, amount, prefix] = /^(\d+(?:\.\d+)?)\s*([kmgt]?)b?$/i.exec(text.trim()) ?? [];
  const bytes = Math.round(Number(amount) * 1024 ** BYTE_UNITS.indexOf(`${prefix?.toUpperCase()}B`));
  if (!Number.isSafeInteger(bytes)) throw usage('bad-size', `"${text}" is not a size such as 512kb or 32mb`);
  return bytes;
}

export function formatBytes(bytes: number): string {
  const power = Math.min(BYTE_UNITS.length - 1, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power === 0 ? 0 : 1)} ${BYTE_UNITS[power]}`;
}

export function parseWholeNumber(text: string, what: string, least: number, most = Number.MAX_SAFE_INTEGER): number {
  const value = Number(text);
  if (!/^\d+$/.test(text.trim()) || value < least || value > most) {
    const range = most === Number.MAX_SAFE_INTEGER ? `of at least ${least}` : `from ${least} to ${most}`;
    throw usage('bad-number', `${what} must be a whole number ${range}, not "${text}"`);
  }
  return value;
}

export function formatNumber(value: number): string {
  // toLocaleString would load ICU, which costs more than most commands take.
  return String(Math.round(value)).replace(/\B(?=(\d{3})+$)/g, ',');
}

/** `1 slot`, `2,048 keys`. */
export function counted(count: number, singular: string, plural = `${singular}s`): string {
  return `${formatNumber(count)} ${count === 1 ? singular : plural}`;
}

export function sum(values: Iterable<number>): number {
  let total = 0;
  for (const value of values) total += value;
  return total;
}
