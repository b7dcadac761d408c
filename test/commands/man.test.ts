import { spawnSync } from 'node:child_process';
import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { manPage } from '../../scripts/man-page.js';
import { listCommands } from '../../src/commands/command.js';
import { buildProgram } from '../../src/commands/program.js';
import { findOnPath, projectRoot } from '../support/index.js';

const program = await buildProgram();
const page = manPage(program);
const mandoc = (...args) => spawnSync('mandoc', args, { input: page, encoding: 'utf8' });

test('the page is up to date; if not, run "npm run man"', () => {
  expect(readFileSync(join(projectRoot, 'man/codis-admin.1'), 'utf8')).toBe(page);
});

test.runIf(findOnPath('mandoc'))('it passes mandoc -Tlint', () => {
  const { stdout, stderr } = mandoc('-Tlint');
  // The page's date is the release's, whatever this machine's clock says.
  expect((stdout + stderr).replace(/.*date in the future.*\n/, '')).toBe('');
});

test.runIf(findOnPath('mandoc'))('it shows every option, variable and example as it is typed', () => {
  const text = mandoc('-Tascii', '-Owidth=200').stdout.replace(/.[\b]/g, '');
  for (const { command, children, options } of listCommands(program)) {
    for (const { flags } of options) expect(text).toContain(flags);
    if (children.length === 0) for (const example of command.examples) expect(text).toContain(example);
  }
  for (const [name] of program.helpInformation().matchAll(/CODIS_\w+|NO_COLOR/g)) {
    expect(text).toMatch(new RegExp(`^ +${name}\\s+Stands for --`, 'm'));
  }
});

test('it gives the pace options once, and recovery lines that parse', async () => {
  expect(page.match(/^\\fB\\-\\-method /gm)).toHaveLength(1);
  const recovery = /^\.SH RECOVERY\n(.*?)^\.SH/ms.exec(page)![1].replaceAll('\\-', '-');
  const lines = [...recovery.matchAll(/^codis-admin (.*)$/gm)].map((match) => match[1]);
  expect(lines).toContain('slot-migrate --resume');
  for (const line of lines) {
    const parser = await buildProgram();
    for (const { command } of listCommands(parser)) command.exitOverride();
    await parser.parseAsync(line.split(' '), { from: 'user' });
    expect(parser.invocation, line).toBeDefined();
  }
});

test('the pages that it names are shipped', () => {
  const { files } = JSON.parse(readFileSync(join(projectRoot, 'package.json'), 'utf8'));
  const names = page.replaceAll('\\-', '-').match(/(?:runbooks\/)?[\w-]+\.md/g)!;
  expect(files).toContain('docs');
  expect(names.filter((name) => !existsSync(join(projectRoot, 'docs', name)))).toEqual([]);
});
