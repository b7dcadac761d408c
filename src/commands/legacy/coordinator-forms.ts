/** The lines that name a coordinator, and `--config-convert`. They share the code of `lock` and `config`. */
import { refused } from '../../model/errors.js';
import { shellWord } from '../../model/shell.js';
import { UNASSIGNED } from '../../model/topology.js';
import type { Topology } from '../../model/topology.js';
import {
  convertCodis2Dump,
  MAX_DUMP_BYTES,
  originalDocument,
  parseDump,
  readDumpJson,
} from '../../plan/formats/dump-file.js';
import { restoreDump } from '../config.js';
import { readInputFile } from '../input-file.js';
import type { Session } from '../session.js';
import { withLineSession } from './connect.js';
import type { Form, Line } from './line.js';
import { printJson, withSortedKeys } from './output.js';

export const coordinatorForms: readonly Form[] = [
  form('remove-lock product', removeLock),
  form('config-dump product', dump, '1'),
  { needs: 'config-convert', run: convert },
  form('config-restore product', restore, 'confirm'),
  form('dashboard-list', listDashboards),
];

function form(needs: string, action: (line: Line, session: Session) => Promise<unknown>, allows = ''): Form {
  return {
    needs: `${needs} zookeeper|etcd|filesystem`,
    allows: `${allows} zookeeper-auth etcd-auth`,
    run: (line) => withLineSession(line, (session) => action(line, session)),
  };
}

async function removeLock(_line: Line, session: Session): Promise<void> {
  const { removeLock } = await import('../../product/lock-removal.js');
  await removeLock(await session.cluster(), { force: true, dryRun: false });
}

async function dump(line: Line, session: Session): Promise<void> {
  const { readCodis2Dump, readDump } = await import('../../inspect/dump.js');
  const cluster = await session.cluster();
  if (line.has('1')) return printJson(line, withSortedKeys(await readCodis2Dump(cluster)));
  const found = await readDump(cluster);
  if (isEmpty(found)) throw refused('product-missing', `product ${line.text('product')} has no group and no proxy`);
  printJson(line, originalDocument(found));
}

async function convert(line: Line): Promise<void> {
  const file = line.text('config-convert');
  printJson(line, convertCodis2Dump(await readInputFile(file, undefined, MAX_DUMP_BYTES), file));
}

/** `--config-restore` refuses what the original refuses, although `config restore` can do more. */
async function restore(line: Line, session: Session): Promise<void> {
  const file = line.text('config-restore');
  const text = await readInputFile(file, undefined, MAX_DUMP_BYTES);
  const parsed = parseDump(text, file);
  const listed = readDumpJson(text, file, (document) => (document.slots ?? []) as { id?: number }[]);
  const slots = listed.flatMap(({ id = 0 }) => parsed.slots[id] ?? []);
  const hint = `codis-admin config restore ${shellWord(file)}`;
  const unsettled = slots.some(({ group_id, action }) => group_id === UNASSIGNED || action.state !== undefined);
  if (unsettled || parsed.groups.some(({ promoting }) => promoting.state !== undefined)) {
    throw refused('bad-dump', `${file} has an unassigned slot, or an unfinished move or promotion`, { hint });
  }
  if (!line.has('confirm')) return printJson(line, originalDocument({ ...parsed, slots }));
  const product = line.text('product');
  const present = await (await session.cluster()).requireStore().load(product);
  if (present && !isEmpty(present)) throw refused('product-in-use', `product ${product} is not empty`, { hint });
  await restoreDump(session, parsed);
}

async function listDashboards(line: Line, session: Session): Promise<void> {
  const store = (await session.cluster()).requireStore();
  const entries = (await store.listProducts()).map(async (name) => ({
    name,
    dashboard: (await store.readLock(name))?.adminAddress ?? '',
  }));
  printJson(line, await Promise.all(entries));
}

function isEmpty({ groups, proxies }: Pick<Topology, 'groups' | 'proxies'>): boolean {
  return groups.length === 0 && proxies.length === 0;
}
