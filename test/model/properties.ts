import fc from 'fast-check';
import { expect } from 'vitest';
import { CodisError } from '../../src/model/errors.js';

export function check<T>(property: fc.IProperty<T>) {
  fc.assert(property, { seed: 32, numRuns: 300 });
}

export const spaces = fc.constantFrom('', ' ', '  ', '\t');

/** Near misses made of a syntax's own pieces, and now and then anything at all. */
export function textOf(...pieces: string[]) {
  return fc.oneof(
    { arbitrary: fc.string({ unit: fc.constantFrom(...pieces), maxLength: 8 }), weight: 4 },
    fc.string({ unit: 'binary' }),
  );
}

/** Undefined for a usage error. Any other error fails the test. */
export function parsedOrRefused<T>(parse: (text: string) => T, text: string): T | undefined {
  try {
    return parse(text);
  } catch (error) {
    if (error instanceof CodisError && error.kind === 'usage') return undefined;
    throw error;
  }
}

export function expectUsageError(parse: (text: string) => unknown, text: string) {
  expect(parsedOrRefused(parse, text)).toBeUndefined();
}
