import { writeFileSync } from 'node:fs';
import { beforeAll, describe, expect, test } from 'vitest';
import { hasRealCodis, runInProcess, waitFor } from '../support/index.js';
import { STEPS } from './lines.js';
import { runOriginal } from './original.js';
import { expectSameAsRecorded, type Recording } from './replay.js';
import { type Site, startSite } from './site.js';

describe.skipIf(!hasRealCodis)('this tool and the original, on equal clusters', () => {
  let theirs: Site;
  let ours: Site;
  beforeAll(async () => void ([theirs, ours] = await Promise.all([startSite(), startSite()])));

  test.each(STEPS.map((step) => [step.line, step] as const))('%s', async (_, step) => {
    if (step.fresh) await Promise.all([theirs.lookAgain(), ours.lookAgain()]);
    const env = step.needsPassword ? { CODIS_AUTH: ours.auth } : {};
    const [expected, actual] = await Promise.all([
      theirs.recordOriginal(step),
      runInProcess(ours.args(step.line), { env }),
    ]);
    expect(actual.code, actual.stderr).toBe(expected.code);
    if (!step.varies) expect(ours.neutral(actual.stdout)).toBe(theirs.neutral(expected.stdout));
    await expectSameAsRecorded(expected);
    if (step.includes) expect((await runOriginal(theirs.args(step.includes))).code).toBe(0);
    await Promise.all([theirs.settle(), ours.settle()]);
    expect(await ours.metadata()).toBe(await theirs.metadata());
  });

  test.each([
    ['--proxy={proxy3} -a {auth} --shutdown', (site: Site) => site.proxies[2]!],
    ['--dashboard={dashboard} --shutdown', (site: Site) => site.dashboard],
  ])('%s', async (line, daemon) => {
    // Either may exit before its answer is out, which the original reports as a failure.
    await runOriginal(theirs.args(line));
    expect(await runInProcess(ours.args(line))).toMatchObject({ code: 0, stdout: '' });
    await waitFor(() => !daemon(theirs).running && !daemon(ours).running);
    expect((await runInProcess(ours.args(line))).code).toBe((await runOriginal(theirs.args(line))).code);
  });
});

const NEUTRAL: Record<string, unknown> = { pwd: '/opt/codis', sys: 'Linux', hostname: 'ops-1', Stack: null };

/** Keeps a recording small, and free of this machine. The original prints what it is given, so its stdout follows. */
function trimmed(reply: string): unknown {
  const value = JSON.parse(reply, (key, field) => {
    if (Object.hasOwn(NEUTRAL, key) && typeof field !== 'number') return NEUTRAL[key];
    if (Array.isArray(field) && field.length === 1024) return field.slice(0, 3);
    if (field?.redis_version === undefined) return field;
    return Object.fromEntries(
      Object.entries(field).filter(([name]) => /^(role|master_(addr|link_status))$/.test(name)),
    );
  });
  if (typeof value === 'string') return reply;
  return value[1023] === undefined
    ? value
    : Object.fromEntries(Object.entries(value).filter(([slot]) => +slot % 340 < 9));
}

if (hasRealCodis && process.env.RECORD) {
  test('record the original', async () => {
    const site = await startSite();
    const recordings: Recording[] = [];
    for (const step of STEPS) {
      if (step.fresh) await site.lookAgain();
      recordings.push(await site.recordOriginal(step, trimmed));
      await site.settle();
    }
    expect(recordings.filter(({ code }) => code === 0).length).toBeGreaterThan(STEPS.length / 2);
    const lines = recordings.map((recording) => JSON.stringify(recording));
    writeFileSync('test/recordings/legacy-cli/lines.json', `[\n${lines.join(',\n')}\n]\n`);
  });
}
