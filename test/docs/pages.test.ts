import { existsSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { listCommands } from '../../src/commands/command.js';
import { Line } from '../../src/commands/legacy/line.js';
import { formsFor } from '../../src/commands/legacy/run.js';
import { isOriginalLine, tokenize } from '../../src/commands/legacy/tokens.js';
import { buildProgram } from '../../src/commands/program.js';
import { projectRoot } from '../support/index.js';
import { listPages, type Page, readPage } from './markdown.js';

/** At the start of a line, after a prompt, variables or a pipe, or in a loop; up to where the shell takes over. */
const COMMAND = /(?:^(?:\$ )?(?:\w+=\S+ +)*|\| |until )(?:npx )?codis-admin +([^\n|<>#;&]+)/gm;
const WORD = /'([^']*)'|"([^"]*)"|(\S+)/g;

/** Those in prose count too, unless they have a placeholder. */
function commandLines({ blocks, prose }: Page): string[] {
  const spans = [...prose.matchAll(/`([^`]+)`/g)].map((match) => match[1]!.replace(/\s+/g, ' '));
  const code = [
    ...blocks.map(({ code }) => code.replaceAll('\\\n', ' ')),
    ...spans.filter((span) => !/\b[A-Z]+\b|\.\.\./.test(span)),
  ];
  return [...code.join('\n').matchAll(COMMAND)].map((match) => match[1]!.trim());
}

/** Runs nothing. */
async function parse(line: string): Promise<void> {
  const argv = [...line.matchAll(WORD)].map((match) => match[1] ?? match[2] ?? match[3]!);
  if (isOriginalLine(argv)) {
    const original = new Line(tokenize(argv), undefined as never);
    return void original.choose(await formsFor(original));
  }
  const program = await buildProgram(argv);
  for (const { command } of listCommands(program))
    command.exitOverride().configureOutput({ writeOut() {}, writeErr() {} });
  await program.parseAsync(argv, { from: 'user' }).catch((error) => {
    if (error.exitCode !== 0) throw error;
  });
}

/** As GitHub makes them. */
function anchorsOf(path: string): string[] {
  return readPage(path).headings.map((heading) =>
    heading
      .toLowerCase()
      .replace(/[^\w -]/g, '')
      .replaceAll(' ', '-'),
  );
}

function resolves(from: string, link: string): boolean {
  const [file, anchor] = link.split('#');
  const path = file ? join(dirname(from), file) : from;
  return existsSync(join(projectRoot, path)) && (anchor === undefined || anchorsOf(path).includes(anchor));
}

describe.each(listPages())('%s', (path) => {
  const page = readPage(path);

  test('has only command lines that parse', async () => {
    for (const line of commandLines(page)) await expect(parse(line), line).resolves.toBeUndefined();
  });

  test('has no table cell of over 160 characters', () => {
    const cells = (page.prose.match(/^\|.*/gm) ?? []).flatMap((row) => row.split(/(?<!\\)\|/));
    expect(cells.map((cell) => cell.trim()).filter((cell) => cell.length > 160)).toEqual([]);
  });

  test('has only links that resolve', () => {
    const links = [...page.prose.matchAll(/\]\((?!\w+:)([^)\s]+)\)/g)].map((match) => match[1]!);
    expect(links.filter((link) => !resolves(path, link))).toEqual([]);
  });
});

test('the Chinese README has the commands, links and figures of the English one', () => {
  function factsOf(path: string) {
    const { blocks, prose } = readPage(path);
    return {
      commands: blocks.flatMap(({ code }) => code.replace(/ +#.*/g, '').split('\n')),
      spans: prose.match(/`[^`]+`/g)!.sort(),
      links: prose.match(/\]\((?!README)[^)]+\)/g),
      seconds: prose.match(/[\d.]+(?=\ss\b)/g),
    };
  }
  const english = factsOf('README.md');
  expect(english.commands).toContain('npm test');
  expect(factsOf('README.zh-CN.md')).toEqual(english);
});

test('a wrong line or link would be caught', async () => {
  expect(commandLines(readPage('docs/runbooks/scale-out.md'))).toContain('group add 3');
  for (const line of ['group ad 3', 'rebalance --fast', 'server add a:1', '--dashboard=a:1 --create-group'])
    await expect(parse(line), line).rejects.toThrow();
  for (const link of ['nothing.md', 'check.md#nothing']) expect(resolves('docs/testing.md', link)).toBe(false);
});
