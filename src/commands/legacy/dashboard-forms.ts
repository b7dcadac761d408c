/** The lines with `--dashboard`. Each makes the original's calls and reads their effects back, but one that only queues returns at once. */
import type { Effects } from '../../dashboard/legacy-calls.js';
import { readOverview, refuseStrandingAssignment } from '../../dashboard/legacy-checks.js';
import type { AdminApi, DashboardStats, Segment } from '../../dashboard/legacy-checks.js';
import { failed, usage } from '../../model/errors.js';
import { formatNumber } from '../../model/quantities.js';
import { SLOT_COUNT } from '../../model/slots.js';
import { UNASSIGNED } from '../../model/topology.js';
import type { Session } from '../session.js';
import { logLevel, openApi, withEffects, withLineSession } from './connect.js';
import type { Form, Line } from './line.js';
import { groupStatus, printJson, printLines, proxyStatus, rebalancePlan } from './output.js';
import { OVERVIEW_PARTS } from './tokens.js';

type Action = (line: Line, api: AdminApi) => Promise<unknown>;

const TEXT_OPTIONS = ['addr', 'datacenter'];
/** The original has neither on most lines. Here they serve the checks and the read-back. */
const CHECKED = 'force auth';

export const dashboardForms: readonly Form[] = [
  { ...form('', showOverview), parts: OVERVIEW_PARTS },
  form('shutdown', (_, api) => api.shutDown()),
  form('reload', call('reload')),
  form('log-level', (line, api) => api.put('loglevel', [logLevel(line)])),
  form('slots-assign beg end gid|offline', assignSlots, 'confirm force auth'),
  form('slots-status', async (line, api) => printJson(line, await api.get('slots'))),
  form('list-proxy', list('proxy')),
  edit('create-proxy addr', call('proxy/create', 'addr'), (effects, line) => effects.bringOnline(line.text('addr'))),
  edit('online-proxy addr', call('proxy/online', 'addr'), (effects, line) => effects.bringOnline(line.text('addr'))),
  form('remove-proxy addr|token|pid', removeProxies, CHECKED),
  form('reinit-proxy addr|token|pid|all', reinitProxies, CHECKED),
  form('proxy-status', async (line, api) => printLines(line, proxyStatus(await readStats(api)))),
  form('list-group', list('group')),
  edit('create-group gid', call('group/create', 'gid'), (effects, line) => effects.addGroup(line.integer('gid'))),
  edit('remove-group gid', call('group/remove', 'gid'), (effects, line) => effects.removeGroup(line.integer('gid'))),
  form('resync-group gid|all', resyncGroups, CHECKED),
  edit(
    'group-add gid addr',
    call('group/add', 'gid', 'addr', 'datacenter'),
    (effects, line) => effects.addServer(line.integer('gid'), line.text('addr')),
    'datacenter',
  ),
  edit('group-del gid addr', call('group/del', 'gid', 'addr'), (effects, line) =>
    effects.removeServer(line.integer('gid'), line.text('addr')),
  ),
  form('group-status', showGroupStatus),
  edit(
    'replica-groups gid addr enable|disable',
    (line, api) => api.put('group/replica-groups', [...values(line, 'gid', 'addr'), line.has('enable')]),
    (effects, line) => effects.setReplicaReads(line.text('addr'), line.has('enable')),
  ),
  form('promote-server gid addr', promote, CHECKED),
  form('sync-action create addr', call('group/action/create', 'addr')),
  form('sync-action remove addr', call('group/action/remove', 'addr')),
  form('slot-action create sid gid', call('slots/action/create', 'sid', 'gid')),
  form('slot-action remove sid', call('slots/action/remove', 'sid')),
  form(
    'slot-action create-some gid-from gid-to num-slots',
    call('slots/action/create-some', 'gid-from', 'gid-to', 'num-slots'),
  ),
  form('slot-action create-range beg end gid', call('slots/action/create-range', 'beg', 'end', 'gid')),
  form('slot-action interval', call('slots/action/interval', 'interval')),
  form('slot-action disabled', (line, api) => api.put('slots/action/disabled', [line.integer('disabled') !== 0])),
  form('rebalance', rebalance, 'confirm'),
  edit('sentinel-add addr', call('sentinels/add', 'addr'), (effects, line) => effects.addSentinel(line.text('addr'))),
  edit(
    'sentinel-del addr',
    (line, api) => api.put('sentinels/del', [line.text('addr'), line.has('force')]),
    (effects, line) => effects.removeSentinel(line.text('addr')),
  ),
  edit('sentinel-resync', call('sentinels/resync-all'), (effects) => effects.resyncSentinels()),
];

function form(needs: string, action: Action, allows?: string): Form {
  return {
    needs: `dashboard ${needs}`.trim(),
    allows,
    run: async (line) => action(line, await openApi(line, 'dashboard')),
  };
}

/** A line of one call, which `use` makes and reads back. */
function edit(needs: string, send: Action, use: (effects: Effects, line: Line) => Promise<void>, allows = ''): Form {
  const action: Action = (line, api) =>
    withEffects(
      line,
      api,
      () => send(line, api),
      (effects) => use(effects, line),
    );
  return form(needs, action, `${CHECKED} ${allows}`.trim());
}

/** One call, whose path ends in the values of these options. */
function call(verb: string, ...options: string[]): Action {
  return (line, api) => api.put(verb, values(line, ...options));
}

function list(part: 'group' | 'proxy'): Action {
  return async (line, api) =>
    printJson(line, (await readOverview<{ stats: DashboardStats }>(api.peer)).stats[part].models);
}

function values(line: Line, ...options: string[]): Segment[] {
  return options
    .filter((name) => line.has(name))
    .map((name) => (TEXT_OPTIONS.includes(name) ? line.text(name) : line.integer(name)));
}

function readStats(api: AdminApi): Promise<DashboardStats> {
  return api.get('stats');
}

async function showOverview(line: Line, api: AdminApi): Promise<void> {
  const overview = await readOverview<{ stats?: object }>(api.peer);
  const parts: Record<string, unknown> = { ...overview.stats, ...overview };
  printJson(line, line.part === undefined ? overview : parts[line.part]);
}

async function showGroupStatus(line: Line, api: AdminApi): Promise<void> {
  printLines(line, groupStatus(await readStats(api)));
}

async function promote(line: Line, api: AdminApi): Promise<void> {
  const [group, server] = [line.integer('gid'), line.text('addr')];
  const use = async (effects: Effects, session: Session): Promise<void> => {
    const { promoteAsOriginal } = await import('../../dashboard/legacy-promotion.js');
    await promoteAsOriginal(await session.cluster(), await effects.probed(), {
      group,
      server,
      force: line.has('force'),
    });
  };
  await withEffects(line, api, () => api.put('group/promote', [group, server]), use);
  await showGroupStatus(line, api);
}

async function resyncGroups(line: Line, api: AdminApi): Promise<void> {
  const ids = line.has('all') ? (await readStats(api)).group.models.map(({ id }) => id) : [line.integer('gid')];
  for (const id of ids)
    await withEffects(
      line,
      api,
      () => api.put('group/resync', [id]),
      (effects) => effects.resyncGroup(id),
    );
}

async function rebalance(line: Line, api: AdminApi): Promise<void> {
  printLines(line, rebalancePlan(api.parse(await api.put('slots/rebalance', [line.has('confirm')]))));
}

async function removeProxies(line: Line, api: AdminApi): Promise<void> {
  for (const token of await chosenTokens(line, api)) {
    const send = (): Promise<string> => api.put('proxy/remove', [token, line.has('force')]);
    await withEffects(line, api, send, (effects) => effects.removeProxy(token));
  }
}

function reinit(line: Line, api: AdminApi, token: string): Promise<void> {
  return withEffects(
    line,
    api,
    () => api.put('proxy/reinit', [token]),
    (effects) => effects.bringOnline(token),
  );
}

async function reinitProxies(line: Line, api: AdminApi): Promise<void> {
  if (!line.has('all')) {
    for (const token of await chosenTokens(line, api)) await reinit(line, api, token);
    return;
  }
  for (const proxy of (await readStats(api)).proxy.models) {
    printJson(line, proxy, 'reinit proxy: ');
    await reinit(line, api, proxy.token);
  }
}

/** `--pid` is the proxy's id, not its process's. With `--force`, to find none is no error. */
async function chosenTokens(line: Line, api: AdminApi): Promise<string[]> {
  if (line.has('token')) return [line.text('token')];
  const wanted = line.has('pid') ? line.integer('pid') : line.text('addr');
  const found = (await readStats(api)).proxy.models.filter(({ id, admin_addr }) => [id, admin_addr].includes(wanted));
  if (found.length > 0 || line.has('force')) return found.map(({ token }) => token);
  throw failed('proxy-missing', `no proxy ${wanted} is registered`);
}

/** The preview takes any range, so a typo must not exhaust memory. */
const WIDEST_RANGE = 100_000;

export async function assignSlots(line: Line, api: AdminApi): Promise<void> {
  const [first, last] = [line.integer('beg'), line.integer('end')];
  if (last - first >= WIDEST_RANGE) {
    throw usage('bad-slot', `the range has over ${formatNumber(WIDEST_RANGE)} slots, where there are ${SLOT_COUNT}`);
  }
  const offline = line.has('offline');
  const group = offline ? UNASSIGNED : line.integer('gid');
  const slots = Array.from({ length: last - first + 1 }, (_, index) => first + index);
  const records = slots.map((id) => ({ id, group_id: group, action: {} }));
  if (!line.has('confirm')) return printJson(line, records);
  // The dashboard refuses anything else as a whole.
  const valid = first >= 0 && last < SLOT_COUNT && (offline || group !== UNASSIGNED);
  if (valid && !line.has('force')) {
    await withLineSession(line, async (session) =>
      refuseStrandingAssignment(await session.cluster(), api, { slots, group }),
    );
  }
  const call = (): Promise<string> => api.put('slots/assign', offline ? ['offline'] : [], records);
  await withEffects(line, api, call, (effects) => effects.assignSlots(slots, group));
}
