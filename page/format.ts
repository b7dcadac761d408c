/** Figures as the page shows them. One that is unknown is a dash. */

const UNKNOWN = '–';
const WHOLE = new Intl.NumberFormat('en', { maximumFractionDigits: 0 });
const SHORT = new Intl.NumberFormat('en', { notation: 'compact', maximumSignificantDigits: 3 });
const BYTE_UNITS = ['B', 'KB', 'MB', 'GB', 'TB'];

export function whole(value: number | null | undefined): string {
  return value === null || value === undefined ? UNKNOWN : WHOLE.format(value);
}

/** `12.3K` */
export function short(value: number | null): string {
  return value === null ? UNKNOWN : SHORT.format(value);
}

export function counted(count: number, singular: string, plural = `${singular}s`): string {
  return `${whole(count)} ${count === 1 ? singular : plural}`;
}

export function bytes(value: number | null | undefined): string {
  if (value === null || value === undefined) return UNKNOWN;
  const power = Math.min(BYTE_UNITS.length - 1, Math.floor(Math.log2(Math.max(1, value)) / 10));
  const amount = value / 1024 ** power;
  return `${Number(amount.toFixed(amount < 100 ? 1 : 0))} ${BYTE_UNITS[power]}`;
}

/** `0.42 ms`, `8.22 s` */
export function latency(milliseconds: number | null): string {
  if (milliseconds === null) return UNKNOWN;
  const rounded = Number(milliseconds.toPrecision(3));
  return rounded < 1000 ? `${rounded} ms` : `${Number((rounded / 1000).toPrecision(3))} s`;
}

export function duration(milliseconds: number): string {
  const seconds = Math.round(milliseconds / 1000);
  if (seconds < 60) return `${seconds} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ${seconds % 60} s`;
  return `${Math.floor(seconds / 3600)} h ${Math.floor((seconds % 3600) / 60)} min`;
}

/** In the reader's time zone, and with the day unless it is today. */
export function moment(date: Date): string {
  const time = date.toLocaleTimeString('en-GB');
  if (date.toDateString() === new Date().toDateString()) return time;
  return `${date.toLocaleDateString('en-GB', { day: 'numeric', month: 'short' })} ${time}`;
}

export function sentence(text: string): string {
  return text.startsWith('codis-') ? text : text.charAt(0).toUpperCase() + text.slice(1);
}
