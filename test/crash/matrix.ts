/** Stops a move, and an abort, at each effect that a clean run is seen to have. */
import { expect, it } from 'vitest';
import { succeeded, type CliArgs } from '../support/index.js';
import { runScripted, type Fault, type Script, type ScriptedResult } from './faults.js';
import { ABORT, RESUME, SLOTS, Stage, type Mover } from './stage.js';

export interface Point {
  readonly index: number;
  readonly effect: string;
  /** How many effects of this name came before. Batches that are under way together can land in either order. */
  readonly earlier: number;
}

/** Of a pipeline of like commands, only the first and the last. The point after one effect is that before the next. */
function pointsOf(effects: readonly string[]): Point[] {
  return effects
    .map((effect, index) => ({ effect, index, earlier: countOf(effect, effects.slice(0, index)) }))
    .filter(({ effect, index }) => effects[index - 1] !== effect || effects[index + 1] !== effect);
}

function countOf(effect: string, effects: readonly string[]): number {
  return effects.filter((each) => each === effect).length;
}

export async function recordMove(stage: Stage, script?: Script): Promise<Point[]> {
  const result = await stage.run(stage.move, script);
  succeeded(result);
  await stage.expectAtRest(SLOTS.map(() => stage.target));
  return pointsOf(result.effects);
}

/** With no client writing, and from the journal on. */
async function recordQuietMove(stage: Stage): Promise<Point[]> {
  const result = await runScripted(stage.cluster, stage.withFlags(stage.move));
  succeeded(result);
  await stage.expectAtRest(SLOTS.map(() => stage.target));
  const journalled = result.effects.findIndex((effect) => effect.startsWith('store'));
  return pointsOf(result.effects).filter(({ index }) => index > journalled);
}

/** Leaves the first wave part-way to the target, and the second queued or locked. */
export async function crashHalfWay(stage: Stage): Promise<void> {
  const halfWay = /^SLOTSMGRT.* database 3|^store 2=finished/;
  let hasSwitched = false;
  // From a codis-server the first wave is purged before the second begins.
  const isPurging = (effect: string) =>
    (hasSwitched ||= /^store 0=finished/.test(effect)) && /^EVAL .* 3$/.test(effect);
  const isDue = (effect: string) => (stage.mover === 'codis copy' ? isPurging(effect) : halfWay.test(effect));
  const { stderr } = await stage.run(stage.move, { fault: (effect) => isDue(effect) && 'crash' });
  expect(stderr).toContain('the process is dead');
}

export async function recordAbort(stage: Stage, script?: Script): Promise<Point[]> {
  await crashHalfWay(stage);
  const result = await stage.run(ABORT, script);
  succeeded(result);
  await stage.expectAtRest(SLOTS.map(() => stage.source));
  return pointsOf(result.effects);
}

function at(point: Point, fault: Fault): Script['fault'] {
  let seen = 0;
  return (effect) => effect === point.effect && seen++ === point.earlier && fault;
}

async function stopAt(stage: Stage, command: CliArgs, point: Point, fault: Fault, script?: Script): Promise<void> {
  const owners = await stage.ownersAfter(command);
  const result = await stage.run(command, { ...script, fault: at(point, fault) });
  expectReached(result, point);
  if (fault !== 'crash') expect(await stage.lockedSlots(), result.stderr).toEqual([]);
  // A lost coordinator is ridden out.
  if (fault.startsWith('lost') && point.effect.startsWith('store')) succeeded(result);
  if (result.code === 0) expect(await stage.ownersAfter(RESUME)).toEqual(owners);
  else expect(result.code, result.stderr).toBe(1);
  await stage.serveClients();
}

function expectReached(result: ScriptedResult, { effect, earlier }: Point): void {
  expect(countOf(effect, result.effects), result.stderr).toBeGreaterThan(earlier);
}

/** Each case starts from the last one's end, so after a failure the rest would only repeat it. */
function forEachPoint(title: string, points: readonly Point[], check: (point: Point) => Promise<void>): void {
  if (points.length === 0) throw new Error(`no case for "${title}"`);
  for (const point of points) {
    it(title.replace('%s', `${point.index} (${point.effect})`), async ({ skip }) => {
      skip(spoilt);
      spoilt = true;
      await check(point);
      spoilt = false;
    });
  }
}

let spoilt = false;

/** A crash is followed by a resume and by an abort; any other fault, by each in turn. */
export function moveCases(stage: Stage, points: readonly Point[], fault: Fault, script?: Script): void {
  for (const [turn, way] of ['resume', 'abort'].entries()) {
    const chosen = points.filter((_, position) => fault === 'crash' || position % 2 === turn);
    forEachPoint(`move: ${fault} at %s, then ${way}`, chosen, async (point) => {
      await stopAt(stage, stage.move, point, fault, script);
      const forward = chosen.indexOf(point) % 2 ? RESUME : stage.move;
      await stage.finishWith(way === 'abort' ? ABORT : forward);
    });
  }
}

export function abortCases(stage: Stage, points: readonly Point[], fault: Fault, script?: Script): void {
  forEachPoint(`abort: ${fault} at %s, then abort`, points, async (point) => {
    await crashHalfWay(stage);
    await stopAt(stage, ABORT, point, fault, script);
    succeeded(await stage.run(ABORT));
    await stage.expectAtRest(SLOTS.map(() => stage.source));
  });
}

export function only(points: readonly Point[], effects: RegExp): Point[] {
  const chosen = points.filter(({ effect }) => effects.test(effect));
  if (chosen.length === 0) throw new Error(`no effect matches ${effects}: ${points.map(({ effect }) => effect)}`);
  return chosen;
}

/** The cases for one mover, on ZooKeeper. */
export async function crashMatrix(mover: Mover): Promise<void> {
  const stage = await Stage.start(mover);
  const [move, abort] = [await recordMove(stage), await recordAbort(stage)];
  moveCases(stage, move, 'crash');
  moveCases(stage, move, 'lost-reply');
  // The two methods of the codis mover differ only in how keys travel, and an abort finishes a slot in sync.
  const own = mover === 'codis sync' ? /^SLOTSMGRT/ : /^/;
  moveCases(stage, only(only(move, own), /proxy 1$|database 3$/), 'lost-request');
  abortCases(stage, only(abort, own), 'crash');
  if (mover !== 'codis sync') abortCases(stage, only(abort, /^store/), 'lost-reply');
  freezeCases(stage, only(await recordQuietMove(stage), own));
}

/**
 * A run wakes with its next effect already on the way, after another has taken over. A push cannot be called back, so
 * clients keep still here until the woken run has put the routes right.
 */
function freezeCases(stage: Stage, points: readonly Point[]): void {
  forEachPoint('move: frozen at %s while another run ends it', points, async (point) => {
    const takeOver = points.indexOf(point) % 3 || /proxy 1$/.test(point.effect) ? ABORT : RESUME;
    let owners: number[] = [];
    const woken = await runScripted(stage.cluster, stage.withFlags(stage.move), {
      fault: at(point, 'freeze'),
      async whileFrozen() {
        await stage.lapseLock();
        owners = await stage.ownersAfter(takeOver);
        succeeded(await stage.run(takeOver));
        await stage.serveClients();
      },
    });
    expectReached(woken, point);
    if (owners.includes(stage.source)) expect(woken.code, woken.stderr).toBe(1);
    await stage.expectAtRest(owners);
  });
}
