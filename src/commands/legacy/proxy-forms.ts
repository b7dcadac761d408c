/** The lines with `--proxy`. */
import * as v from 'valibot';
import { readOverview, refuseOldTable } from '../../dashboard/legacy-checks.js';
import type { Segment } from '../../dashboard/legacy-checks.js';
import { describeSlots } from '../../model/change.js';
import { failed, usage } from '../../model/errors.js';
import type { Route } from '../../model/routes.js';
import { SLOT_COUNT } from '../../model/slots.js';
import { readInputFile } from '../input-file.js';
import { logLevel, openApi, peerOf, withLineSession } from './connect.js';
import type { Form, Line } from './line.js';
import { printJson } from './output.js';

const integer = v.pipe(v.number(), v.safeInteger());
const unset = <Schema extends v.GenericSchema>(schema: Schema): v.GenericSchema => v.nullish(schema);

/** Checked here, since a proxy answers 200 to a body that it cannot decode. */
const Routes = v.array(
  v.object({
    id: v.nullish(v.pipe(integer, v.minValue(0), v.maxValue(SLOT_COUNT - 1)), 0),
    locked: unset(v.boolean()),
    backend_addr: unset(v.string()),
    backend_addr_group_id: unset(integer),
    migrate_from: unset(v.string()),
    migrate_from_group_id: unset(integer),
    forward_method: unset(integer),
    replica_groups: unset(v.array(v.array(v.string()))),
  }),
);

export const proxyForms: readonly Form[] = [
  { needs: 'proxy', allows: 'auth', parts: ['config', 'model', 'stats', 'slots'], run: showOverview },
  { needs: 'proxy start', allows: 'auth force', run: start },
  { needs: 'proxy shutdown', allows: 'auth', run: async (line) => (await openApi(line, 'proxy')).shutDown() },
  call('log-level', 'loglevel', (line) => [logLevel(line)]),
  { needs: 'proxy fillslots', allows: 'auth locked', run: fillSlots },
  call('reset-stats', 'stats/reset'),
  call('forcegc', 'forcegc'),
];

function call(option: string, verb: string, segments: (line: Line) => Segment[] = () => []): Form {
  return {
    needs: `proxy ${option}`,
    allows: 'auth',
    run: async (line) => (await openApi(line, 'proxy')).put(verb, segments(line)),
  };
}

async function showOverview(line: Line): Promise<void> {
  const overview = await readOverview<Record<string, unknown>>(peerOf(line, 'proxy'));
  printJson(line, line.part === undefined ? overview : overview[line.part]);
}

async function start(line: Line): Promise<void> {
  const api = await openApi(line, 'proxy');
  if (!line.has('force')) await withLineSession(line, async (session) => refuseOldTable(await session.cluster(), api));
  await api.put('start');
  if ((await api.get<{ online?: boolean }>('stats')).online) return;
  throw failed('proxy-error', `proxy ${api.peer.address} accepted the call, but is not online`);
}

async function fillSlots(line: Line): Promise<void> {
  const routes = await readRoutes(line.text('fillslots'));
  const api = await openApi(line, 'proxy');
  const sent = line.has('locked') ? routes.map((route) => ({ ...route, locked: true })) : routes;
  await api.put('fillslots', [], sent);
  const [wanted, found] = [writesBySlot(sent), writesBySlot(await api.get<Route[]>('slots'))];
  const stale = [...wanted.keys()].filter((id) => wanted.get(id) !== found.get(id));
  if (stale.length === 0) return;
  throw failed('proxy-stale', `proxy ${api.peer.address} does not route ${describeSlots(stale)} as pushed`);
}

/** A file may spell an empty field as null or "", where a proxy omits it. Of two routes for a slot, the last counts. */
function writesBySlot(routes: readonly Route[]): Map<number, string> {
  return new Map(routes.map((route) => [route.id, [route.backend_addr, route.migrate_from, !route.locked].join()]));
}

async function readRoutes(file: string): Promise<Route[]> {
  const text = await readInputFile(file);
  const result = v.safeParse(v.pipe(v.string(), v.parseJson(), Routes), text);
  if (result.success) return result.output as Route[];
  const [issue] = result.issues;
  const cause =
    issue.type === 'parse_json' ? 'it is not JSON' : `${v.getDotPath(issue) ?? 'the whole'}: ${issue.message}`;
  throw usage('bad-file', `${file} is not a list of slots: ${cause}`);
}
