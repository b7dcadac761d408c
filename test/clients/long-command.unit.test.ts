import fc from 'fast-check';
import { Command } from 'ioredis';
import { expect, test } from 'vitest';
import { encodeCommand } from '../../src/clients/resp.js';
import { check } from '../model/properties.js';

const bytes = fc.constantFrom(0, 1, 9, 10, 99, 100, 1000).chain((n) => fc.uint8Array({ minLength: n, maxLength: n }));
const argument = fc.oneof(bytes.map(Buffer.from), fc.integer(), fc.string({ unit: 'grapheme' }));

test('a command is encoded as ioredis would encode it', () => {
  check(
    fc.property(fc.array(argument), (args) => {
      const expected = Buffer.from(new Command('EXISTS', args).toWritable({}));
      expect(encodeCommand(['EXISTS', ...args]).toString('latin1')).toBe(expected.toString('latin1'));
    }),
  );
});
