/** The web page: its files, and the JSON documents that it fetches. */
import { readdir, readFile } from 'node:fs/promises';
import { createRequire } from 'node:module';
import { basename, dirname, join } from 'node:path';
import { Hono } from 'hono';
import type { Context } from 'hono';
import { getMimeType } from 'hono/utils/mime';
import { quorumLossOf } from '../health/findings/coordinator.js';
import { holdersOf } from '../inspect/survey.js';
import type { HistoryEntry } from '../model/audit.js';
import type { CodisError } from '../model/errors.js';
import { unfinishedSlots } from '../model/moves.js';
import type { HintPart, KeyLookup, PageCluster, PageFinding, PageView, SlotKeys, SlotRange } from '../model/page.js';
import { isSplit, servingGroup } from '../model/routes.js';
import { isSlotMove, runTitle } from '../model/run.js';
import type { MoveStatus } from '../model/run.js';
import type { Settings } from '../model/settings.js';
import { parseSlots, slotOfKey } from '../model/slots.js';
import { masterOf, slotOf, UNASSIGNED } from '../model/topology.js';
import type { Topology } from '../model/topology.js';
import { moveActions } from './action-lines.js';
import type { BackgroundPoller } from './background.js';
import { commandToCopy, splitHint } from './hints.js';
import type { Routes } from './listener.js';
import { coordinatorOf, oncePerSnapshot } from './status-cache.js';
import type { PollResult, StatusCache } from './status-cache.js';

interface PageOptions {
  readonly product: string;
  readonly settings: Settings;
  readonly watchdog: boolean;
  readonly acts: boolean;
  readonly intervalMs: number;
  readonly cache: StatusCache;
  readonly background: BackgroundPoller;
}

export async function pageRoutes(options: PageOptions): Promise<Routes> {
  const { product, watchdog, acts, intervalMs, cache, background } = options;
  const settings = { ...options.settings, product };
  const routes: Routes = new Hono();
  const assets = await readAssets();
  const view = oncePerSnapshot(cache, ({ poll, failure }) => {
    const cluster = poll ? pageCluster(poll, background.slotKeys, background.history, settings) : null;
    const document: PageView = {
      product,
      watchdog,
      acts,
      intervalMs,
      coordinator: coordinatorOf({ poll, failure }),
      failure: failure ? failureFinding(failure, settings) : null,
      cluster,
    };
    return Buffer.from(JSON.stringify(document));
  });
  const trends = oncePerSnapshot(cache, () => Buffer.from(JSON.stringify(background.trendLog.trends)));

  function asset(call: Context, name: string): Response | Promise<Response> {
    const found = assets.get(name);
    return found ? new Response(found.body, { headers: { 'Content-Type': found.type } }) : call.notFound();
  }

  return routes
    .get('/', (call) => asset(call, 'index.html'))
    .get('/assets/:name', (call) => asset(call, call.req.param('name')))
    .get('/api/page/view', () => json(view(), { 'Observation-Age-Ms': `${cache.ageMs}` }))
    .get('/api/page/trends', () => json(trends()))
    .get('/api/page/locate', (call) => {
      const topology = cache.current?.seen.topology;
      if (topology === undefined) return call.text('The cluster cannot be observed.\n', 503);
      return call.json(locateKey(topology, Buffer.from(call.req.query('key') ?? '')));
    });
}

function json(body: Buffer, headers: Readonly<Record<string, string>> = {}): Response {
  return new Response(body, { headers: { 'Content-Type': 'application/json', ...headers } });
}

interface Asset {
  readonly body: Buffer;
  readonly type: string;
}

/**
 * The page's files, by name. A request only picks among these, so none can name a path. They are read once, so that an
 * upgrade under a running process cannot mix two versions.
 */
async function readAssets(): Promise<Map<string, Asset>> {
  const require = createRequire(import.meta.url);
  const folder = join(dirname(require.resolve('codis-admin/package.json')), 'dist/page');
  const own = (await readdir(folder)).map((name) => join(folder, name));
  const plotting = ['uPlot.iife.min.js', 'uPlot.min.css'].map((name) => require.resolve(`uplot/dist/${name}`));
  const assets = [...own, ...plotting].map(
    async (path) => [basename(path), { body: await readFile(path), type: getMimeType(path) ?? 'text/plain' }] as const,
  );
  return new Map(await Promise.all(assets));
}

const HISTORY_ON_PAGE = 30;

function pageCluster(
  poll: PollResult,
  slotKeys: SlotKeys,
  history: readonly HistoryEntry[],
  settings: Settings,
): PageCluster {
  const { findings, ...status } = poll.status;
  return {
    status,
    // Work that a live process has under way is shown as progress, and not as a finding.
    findings: findings
      .filter(({ running }) => !running)
      .map(({ code, severity, message, hint, fix, blocked }) => ({
        severity,
        message,
        hint: splitHint(hint, settings),
        fix: fix !== undefined && blocked === undefined ? code : null,
      })),
    ranges: slotRanges(poll),
    slotKeys,
    moveTitle: runTitle(status.move.kind),
    // Other work can run while a move of slots is unfinished, and is then the one that is shown.
    movePairs: status.move.kind === null || isSlotMove(status.move) ? status.moves : [],
    moveActions: moveActions(status.move),
    moveCommand: nextMoveCommand(status.move, settings),
    history: history.slice(0, HISTORY_ON_PAGE),
    olderHistory: { count: history.slice(HISTORY_ON_PAGE).length, hint: splitHint('codis-admin history', settings) },
  };
}

function failureFinding(failure: CodisError, settings: Settings): PageFinding {
  const { message, hint = '' } = quorumLossOf(failure)?.findings[0] ?? failure;
  // The page has no command to run again: it goes on trying by itself.
  return {
    severity: 'problem',
    message,
    hint: splitHint(hint.replace(/,? then run the command again$/, ''), settings),
    fix: null,
  };
}

function locateKey(topology: Topology, key: Buffer): KeyLookup {
  const slot = slotOf(topology, slotOfKey(key));
  return {
    slot: slot.id,
    places: holdersOf(slot).map((group) => ({ group, server: masterOf(topology, group) ?? null })),
    target: unfinishedSlots(topology).find((each) => each.slot === slot.id)?.target ?? null,
  };
}

function slotRanges({ seen: { topology }, status }: PollResult): SlotRange[] {
  const stalls = status.findings.filter(({ code, running }) => code === 'proxy-locked' && !running);
  const locked = new Set(stalls.flatMap(({ slots }) => (slots ? parseSlots(slots) : [])));
  // The target of a cutover may well refuse the questions that an observation asks.
  const down = new Set(
    status.groups.filter(({ master }) => !status.cutover && master?.condition !== 'ok').map(({ id }) => id),
  );
  // A slot that has switched is on its target, though its source has yet to be cleaned.
  const targets = new Map(unfinishedSlots(topology).map(({ slot, target }) => [slot, target]));
  const ranges: SlotRange[] = [];
  for (const slot of topology.slots) {
    const owner = isSplit(slot) ? slot.group_id : servingGroup(slot);
    const group = owner === UNASSIGNED ? null : owner;
    const target = targets.get(slot.id) === owner ? null : (targets.get(slot.id) ?? null);
    const trouble = down.has(owner) ? 'down' : locked.has(slot.id) ? 'locked' : null;
    const last = ranges.at(-1);
    if (last?.group === group && last.target === target && last.trouble === trouble)
      ranges[ranges.length - 1] = { ...last, to: slot.id };
    else ranges.push({ from: slot.id, to: slot.id, group, target, trouble });
  }
  return ranges;
}

/** None for a move that a dashboard makes on its own, and for other work that has ended: its own command goes on with it. */
function nextMoveCommand(move: MoveStatus, settings: Settings): HintPart | null {
  const { state, kind } = move;
  if (state === 'running') return kind === null ? null : commandToCopy('codis-admin move pause', settings);
  if (state === 'none' || (state !== 'paused' && kind !== null && !isSlotMove(move))) return null;
  return commandToCopy('codis-admin move resume', settings);
}
