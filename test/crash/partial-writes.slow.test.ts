/** The filesystem and etcd have no transactions, so a write of several nodes can end after any of them. */
import { describe } from 'vitest';
import { abortCases, moveCases, recordAbort, recordMove, type Point } from './matrix.js';
import { Stage } from './stage.js';

/** Where one node has just been written, and nothing else has happened since. */
function partWay(points: readonly Point[]): Point[] {
  const stateOf = (point?: Point) => /^store \d+=(\w+)/.exec(point?.effect ?? '')?.[1];
  return points.filter((point, position) => stateOf(point) && stateOf(point) === stateOf(points[position - 1]));
}

describe.each([
  ['filesystem', 'codis semi-async', 'forwards'],
  ['filesystem', 'stock', 'forwards'],
  ['etcd', 'codis sync', 'backwards'],
  ['etcd', 'stock', 'backwards'],
] as const)('%s, %s', async (coordinator, mover, nodeByNode) => {
  const stage = await Stage.start(mover, { coordinator });
  const script = { nodeByNode };
  const move = partWay(await recordMove(stage, script));
  moveCases(stage, move, 'crash', script);
  moveCases(stage, move, coordinator === 'etcd' ? 'lost-request' : 'refusal', script);
  abortCases(stage, partWay(await recordAbort(stage, script)), 'crash', script);
});
