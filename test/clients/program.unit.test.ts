import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import type { Context } from '../../src/clients/context.js';
import { runProgram } from '../../src/clients/program.js';

/** The error of a program that runs the line and fails. */
async function failureOf(line: string): Promise<string> {
  const folder = mkdtempSync(join(tmpdir(), 'program-'));
  onTestFinished(() => rmSync(folder, { recursive: true }));
  const path = join(folder, 'restart.sh');
  writeFileSync(path, `#!/bin/sh\n${line}\nexit 1\n`, { mode: 0o755 });
  const env = { CODIS_AUTH: 'open-sesame', CODIS_SESSION_AUTH: 'for-clients' };
  const { signal } = new AbortController();
  const context = { settings: { auth: env.CODIS_AUTH }, report: { detail: () => undefined }, signal };
  return runProgram(context as unknown as Context, { path, env, timeoutMs: 60_000 }).then(String, String);
}

test('the end of a password does not show where long output is cut', async () => {
  const message = await failureOf(`printf '%s%04090d' "$CODIS_AUTH" 0`);
  expect(message).toContain('after printing');
  expect(message).not.toContain('sesame');
});

test('no password of the environment shows in what a program printed', async () => {
  expect(await failureOf('echo "$CODIS_AUTH $CODIS_SESSION_AUTH"')).toContain('after printing "*** ***"');
});
