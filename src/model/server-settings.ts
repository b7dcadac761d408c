/** The names and values of CONFIG GET and CONFIG SET. */
import { HIDDEN } from './audit.js';

const SECRET_NAME = /(pass|password|auth|secret|token)$/i;
const UNITS: Readonly<Record<string, number>> = { b: 1, k: 1e3, kb: 2 ** 10, m: 1e6, mb: 2 ** 20, g: 1e9, gb: 2 ** 30 };

export function isSecretSetting(name: string): boolean {
  return SECRET_NAME.test(name);
}

/** A value as it may be printed or stored. That there is no password is no secret. */
export function shownValue(name: string, value: string): string {
  return isSecretSetting(name) && value !== '' ? HIDDEN : value;
}

/** The spelling of Redis 3.2, which every later version takes too. */
export function oldestName(name: string): string {
  return name
    .toLowerCase()
    .replace(/\breplica(s?)\b/g, 'slave$1')
    .replace(/^primary/, 'master');
}

/** Reads a number as a server does, to which `1k` is 1000 and `1kb` is 1024. NaN for any other text. */
export function settingNumber(value: string): number {
  const [, amount, unit = 'b'] = /^(-?\d+(?:\.\d+)?)([a-z]+)?$/.exec(value.trim().toLowerCase()) ?? [];
  return Number(amount) * (UNITS[unit] ?? NaN);
}

export interface BufferLimit {
  readonly hard: number;
  readonly soft: number;
  readonly seconds: number;
}

/** The value of `client-output-buffer-limit`, by class of client: `normal`, `slave` or `pubsub`. */
export function bufferLimits(value: string): Map<string, BufferLimit> {
  return new Map(
    [...value.matchAll(/(\S+) +(\S+) +(\S+) +(\S+)/g)].map(([, kind = '', hard = '', soft = '', seconds = '']) => [
      oldestName(kind),
      { hard: settingNumber(hard), soft: settingNumber(soft), seconds: Number(seconds) },
    ]),
  );
}
