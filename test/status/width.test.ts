import { Chalk } from 'chalk';
import { expect, test } from 'vitest';
import { truncate, wrap } from '../../src/terminal/layout.js';
import { table } from '../../src/terminal/screen.js';

test('columns line up after wide, combining and coloured text', () => {
  const screen = { style: new Chalk({ level: 0 }), width: 80 };
  const red = new Chalk({ level: 1 }).red;
  const rows = [
    ['订单:1', 5],
    ['e\u0301', 12_345],
    ['🔑', 1],
    [{ text: 'ab', paint: red }, 7],
  ];
  expect(table(screen, ['KEY', 'SIZE'], rows).split('\n')).toEqual([
    'KEY      SIZE',
    '订单:1      5',
    'e\u0301       12345',
    '🔑          1',
    `${red('ab')}          7`,
  ]);
});

test('text is cut and wrapped by columns', () => {
  expect([truncate('订单订单', 8), truncate('订单订单', 6), truncate('abcdef', 4)]).toEqual([
    '订单订单',
    '订单…',
    'abc…',
  ]);
  expect(wrap(['订单', '订单', 'a'], 8)).toEqual(['订单', '订单 a']);
});
