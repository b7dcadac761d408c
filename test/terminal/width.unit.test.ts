import { Chalk } from 'chalk';
import { expect, test } from 'vitest';
import { refused } from '../../src/model/errors.js';
import { truncate, wrap } from '../../src/terminal/layout.js';
import { table } from '../../src/terminal/screen.js';
import { Terminal } from '../../src/terminal/terminal.js';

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

const SENTENCE = 'the replica 10.0.0.17:6379 of group 12 has not caught up with its master, and may lack recent writes';

function printed(isTTY: boolean, print: (terminal: Terminal) => void): string[] {
  let text = '';
  const stream = { isTTY, columns: 80, write: (more: string) => (text += more) };
  print(new Terminal({ env: { NO_COLOR: '1' }, stdout: stream, stderr: stream } as any, {}));
  return text.trimEnd().split('\n');
}

test.each<[string, (terminal: Terminal) => void]>([
  ['warning', (terminal) => terminal.warn(SENTENCE)],
  ['note', (terminal) => terminal.note(SENTENCE)],
  ['error', (terminal) => terminal.showError(refused('x', SENTENCE))],
  ['plan', (terminal) => terminal.show(() => SENTENCE)],
  ['result', (terminal) => terminal.showResult({ json: {}, text: () => SENTENCE })],
])('a long %s breaks between words on a terminal, and not at all in a log', (_, print) => {
  const lines = printed(true, print);
  expect(lines.map(({ length }) => length <= 80)).toEqual([true, true]);
  expect([lines.map((line) => line.trim()).join(' ')]).toEqual(printed(false, print));
});

test('a command, a row of a table and a file stay on one line', () => {
  const command = `codis-admin server promote ${'replica-'.repeat(8)}1:6379 --force`;
  const hint = `start it; or, if it is gone: ${command}`;
  expect(printed(true, (terminal) => terminal.showError(refused('x', 'down', { hint })))).toContain(`  ${command}`);
  for (const result of [{ text: () => `1  ${SENTENCE}` }, { text: () => SENTENCE, verbatim: true as const }]) {
    expect(printed(true, (terminal) => terminal.showResult({ json: {}, ...result }))).toHaveLength(1);
  }
});
