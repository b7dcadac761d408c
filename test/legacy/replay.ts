import { expect } from 'vitest';
import { SERVE_OWNER } from '../../src/clients/dashboard.js';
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
  const peer = await playBack(exchanges.flatMap(withReadBack));
  // The checks for stranded and hidden keys ask the servers, which no recording has.
  const isChecked = args.includes('--slots-assign') || exchanges.some(({ path }) => path.includes('proxy/start/'));
  const force = isChecked && !args.includes('--force') ? ['--force'] : [];
  const result = await runInProcess([...args.map((word) => word.replace('{peer}', peer.address)), ...force]);
  expect({ code: result.code, stdout: result.stdout }, result.stderr).toEqual({ code, stdout });
  expect(edits(peer.exchanges)).toEqual(edits(exchanges));
  expect(result.stderr).toMatch(code === 0 ? /^$/ : /^error: .*\n$/);
}

/**
 * The original reads nothing back, so no recording has the replies. A proxy's follow from the edit. A dashboard is
 * played as `serve`, which reads back for itself: the servers, proxies and sentinels of a recording are long gone.
 */
function withReadBack(exchange: Exchange): Exchange[] {
  const { path, reply, body } = exchange;
  if (path === '/api/topom/model') {
    return [{ ...exchange, reply: { ...(typeof reply === 'string' ? JSON.parse(reply) : reply), owner: SERVE_OWNER } }];
  }
  const [, verb, key] = /^\/api\/proxy\/(start|fillslots)\/(\w+)$/.exec(path) ?? [];
  if (verb === undefined) return [exchange];
  const [part, state] = verb === 'start' ? ['stats', { online: true }] : ['slots', body];
  return [exchange, { method: 'GET', path: `/api/proxy/${part}/${key}`, status: 200, reply: state }];
}
