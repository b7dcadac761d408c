import { expect } from 'vitest';
import { runInProcess } from '../support/index.js';
import { edits, type Exchange, playBack } from './tap.js';

/** One run of the original. `{peer}` in its arguments stands for the proxy or dashboard that it called. */
export interface Recording {
  readonly args: readonly string[];
  readonly exchanges: readonly Exchange[];
  readonly stdout: string;
  readonly code: number | null;
}

/** Given the same replies, this tool must send the same edits, print the same bytes and exit alike. */
export async function expectSameAsRecorded({ args, exchanges, stdout, code }: Recording): Promise<void> {
  const peer = await playBack(exchanges);
  // The checks for stranded and hidden keys ask the servers, which no recording has.
  const isChecked =
    args.includes('--slots-assign') || exchanges.some(({ path }) => /proxy\/(create|online|reinit|start)\//.test(path));
  const force = isChecked && !args.includes('--force') ? ['--force'] : [];
  const result = await runInProcess([...args.map((word) => word.replace('{peer}', peer.address)), ...force]);
  expect({ code: result.code, stdout: result.stdout }, result.stderr).toEqual({ code, stdout });
  expect(edits(peer.exchanges)).toEqual(edits(exchanges));
  expect(result.stderr).toMatch(code === 0 ? /^$/ : /^error: .*\n$/);
}
