/** Parses and prints durations, sizes and counts. */
import { usage } from './errors.js';
import { describeValue, nonAsciiNote, normalizeInput } from './user-input.js';

const DAY_MS = 86_400_000;
const MILLISECONDS = new Map(
  Object.entries({
    ns: 1e-6,
    'us µs μs': 1e-3,
    'ms msec msecs millisecond milliseconds 毫秒': 1,
    's sec secs second seconds 秒 秒钟': 1000,
    'm min mins minute minutes 分 分钟': 60_000,
    'h hr hrs hour hours 小时': 3_600_000,
    'd day days 天': DAY_MS,
    'w week weeks 周': 7 * DAY_MS,
  }).flatMap(([names, milliseconds]) => names.split(' ').map((name) => [name, milliseconds] as const)),
);
/** Timers overflow a little past 24 days. */
export const LONGEST_DURATION_MS = 24 * DAY_MS;
const BYTE_UNITS = ['B', 'KB', 'MB', 'GB', 'TB'];
/** As in `10,000`, `10 000` or `10_000`. A point is left out: `10.000` may be ten. */
const GROUPED_DIGITS = /^[1-9]\d{0,2}([, _'])\d{3}(?:\1\d{3})*(?![\d,])/;

/** Reads `500ms`, `1.5s`, `5 min` or `1m30s` as milliseconds. A bare number is seconds, as in Codis's config files. */
export function parseDuration(text: string): number {
  return parseLongDuration(text, LONGEST_DURATION_MS);
}

/** For a duration that no timer has to hold. */
export function parseLongDuration(text: string, longestMs = Number.MAX_SAFE_INTEGER): number {
  const value = normalizeInput(text).toLowerCase();
  // `1,500s` may be a second and a half, but nobody writes a fraction of a millisecond so.
  const spelled = /^[\d.]+$/.test(value)
    ? `${value}s`
    : /^[\d, _']+ms$/.test(value)
      ? withoutDigitSeparators(value)
      : value;
  const parts = [...spelled.matchAll(/(\d+(?:\.\d*)?|\.\d+) ?(\p{L}+) ?/guy)];
  const total = sum(parts.map(([, amount, unit = '']) => Number(amount) * (MILLISECONDS.get(unit) ?? NaN)));
  if (parts.length === 0 || parts.map(([part]) => part).join('') !== spelled || Number.isNaN(total)) {
    const cause = /\d,\d/.test(value) ? '; a comma is ambiguous, so write 1.5s or 1500s' : nonAsciiNote(value);
    throw usage(
      'bad-duration',
      `${describeValue(value)} is not a duration such as 500ms, 10s, 2m, 1h30m or 7d${cause}`,
    );
  }
  if (total > longestMs) throw usage('bad-duration', `a duration is at most ${counted(longestMs / DAY_MS, 'day')}`);
  // A short duration must not round to 0, which often means no limit.
  return total === 0 ? 0 : Math.max(1, Math.round(total));
}

export function formatDuration(milliseconds: number): string {
  if (milliseconds < 1000) return `${Math.round(milliseconds)}ms`;
  if (milliseconds < 59_950) return `${Number((milliseconds / 1000).toFixed(1))}s`;
  const seconds = Math.round(milliseconds / 1000);
  if (seconds < 3600) return `${Math.floor(seconds / 60)}m${seconds % 60}s`;
  return `${Math.floor(seconds / 3600)}h${Math.floor((seconds % 3600) / 60)}m`;
}

/** Such as `1d12h`, for a duration that someone has chosen, which must not be rounded. */
export function formatExactDuration(milliseconds: number): string {
  let left = milliseconds;
  const parts = Object.entries({ d: DAY_MS, h: 3_600_000, m: 60_000, s: 1000, ms: 1 }).map(([unit, size]) => {
    const count = Math.floor(left / size);
    left -= count * size;
    return count === 0 ? '' : `${count}${unit}`;
  });
  return parts.join('') || '0s';
}

/** Reads `32mb` as bytes, in powers of 1024. */
export function parseBytes(text: string): number {
  const value = normalizeInput(text).toLowerCase();
  const [, amount, prefix = ' '] = /^(\d+(?:\.\d*)?|\.\d+) ?(?:([kmgtp])(?:i?b)?|b)?$/.exec(value) ?? [];
  const bytes = Math.round(Number(amount) * 1024 ** ' kmgtp'.indexOf(prefix));
  if (Number.isSafeInteger(bytes)) return bytes;
  throw usage('bad-size', `${describeValue(value)} is not a size such as 512kb or 32mb${nonAsciiNote(value)}`);
}

export function formatBytes(bytes: number): string {
  const power = Math.min(BYTE_UNITS.length - 1, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power === 0 ? 0 : 1)} ${BYTE_UNITS[power]}`;
}

/** The number's digits may be grouped by thousands. */
export function parseWholeNumber(text: string, what: string, least: number, most = Number.MAX_SAFE_INTEGER): number {
  const value = normalizeInput(text);
  const number = /^\+?\d+$/.test(withoutDigitSeparators(value)) ? Number(withoutDigitSeparators(value)) : NaN;
  if (number >= least && number <= most) return number;
  const isUnbounded = most === Number.MAX_SAFE_INTEGER && !(number > most);
  const range = isUnbounded ? `of at least ${least}` : `from ${least} to ${most}`;
  const cause = nonAsciiNote(value);
  throw usage('bad-number', `${what} must be a whole number ${range}, not ${describeValue(value)}${cause}`);
}

/** Takes the separators out of the number that starts a value. */
export function withoutDigitSeparators(value: string): string {
  return value.replace(GROUPED_DIGITS, (digits) => digits.replace(/\D/g, ''));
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
