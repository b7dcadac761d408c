import { refuseDashboard } from '../edit/product.js';
import { formatAddress, parseAddressList } from '../model/address.js';
import type { Change } from '../model/change.js';
import { formatCodisJson } from '../model/codis-json.js';
import { refuseReopening } from '../model/cutover.js';
import { formatSlots } from '../model/slots.js';
import { slotsOwnedBy } from '../model/topology.js';
import type { Dump } from '../model/topology.js';
import { convertCodis2Dump, dumpDocument, MAX_DUMP_BYTES, parseDump } from '../plan/formats/dump-file.js';
import { planRestore } from '../plan/restore.js';
import type { Rebuild } from '../repair/rebuild/plan.js';
import { escapeControls } from '../terminal/printable.js';
import { rebuildView } from '../terminal/rebuild.js';
import type { Result } from '../terminal/terminal.js';
import type { CliCommand } from './command.js';
import { inputName, readInputFile } from './input-file.js';
import type { Session } from './session.js';

interface RebuildOptions {
  readonly proxy?: string[];
  readonly server?: string[];
  readonly force?: boolean;
}

export function define(config: CliCommand): void {
  config.description("Back up, restore and rebuild a product's metadata.").example('config dump > orders.json');
  config
    .command('dump')
    .description("Print the product's metadata.")
    .option('--codis2', 'of a Codis 2 product, for config convert')
    .example('config dump > orders.json')
    .handle(dump);
  config
    .command('restore')
    .description(
      'Write a dump into a product that is new, empty or corrupt, unless the running cluster contradicts it. ' +
        'Servers and proxies are only read.',
    )
    .argument('<file>', 'the dump, or - for stdin')
    .option(
      '--force',
      'even over metadata that differs, or against the running cluster, whose keys a push would then hide',
    )
    .example('config restore orders.json')
    .handle(restore);
  config
    .command('rebuild')
    .summary('Work out lost metadata from what still runs.')
    .description(
      "Work out a product that is lost, stale or corrupt from the proxies' routes, or else from the servers' keys. " +
        'It shows the result and asks, writes it, and brings the proxies in line. No key is moved or deleted.',
    )
    .option('--proxy <addr>', "a proxy's admin address; repeat for each", collectAddresses)
    .option('--server <addr>', 'a server of each group, in the order of their numbers; repeat', collectAddresses)
    .option('--force', 'go on although the product seems to have been cut over')
    .example(
      'config rebuild --proxy proxy1.example:11080 --proxy proxy2.example:11080',
      'config rebuild --server redis1.example:6379 --server redis2.example:6379 --dry-run',
    )
    .handle(rebuild);
  config
    .command('convert')
    .description('Print a Codis 2 dump in the form that config restore takes.')
    .argument('<file>', 'the output of config dump --codis2, or - for stdin')
    .example('config convert codis2.json > orders.json')
    .handle(convert);
}

async function dump(session: Session, { codis2 }: { codis2?: boolean }): Promise<Result> {
  const { readCodis2Dump, readDump } = await import('../inspect/dump.js');
  const cluster = await session.cluster();
  return printed(codis2 ? await readCodis2Dump(cluster) : dumpDocument(await readDump(cluster)));
}

async function restore(session: Session, { force = false }: { force?: boolean }, file: string): Promise<Result> {
  const text = await readInputFile(file, session.terminal.io, MAX_DUMP_BYTES);
  return restoreDump(session, parseDump(text, inputName(file)), force);
}

/** Also for the original's `--config-restore`. */
export async function restoreDump(session: Session, dump: Dump, force = false): Promise<Result> {
  const { checkDump } = await import('../repair/check-dump.js');
  const cluster = await session.cluster();
  let contradictions: string[] = [];
  return session.edit({
    allowMissing: true,
    allowCorrupt: true,
    ask: force,
    unchanged: 'the product already matches the dump',
    async plan(topology, exists) {
      const changes = planRestore(topology, exists, dump, force);
      for (const change of changes) refuseReopening(topology, change);
      if (changes.length === 0) return changes;
      refuseDashboard((await cluster.backend()).via, topology.product);
      contradictions = await checkDump(cluster, topology, dump, force);
      return changes;
    },
    json: ({ changes }) => ({
      changes: withoutDumps(changes),
      /** With `--force`: sentences that say where the running cluster differs from the dump. */
      contradictions,
    }),
  });
}

async function rebuild(session: Session, options: RebuildOptions): Promise<Result> {
  const { planRebuild } = await import('../repair/rebuild/plan.js');
  const cluster = await session.cluster();
  const request = { proxies: options.proxy ?? [], servers: options.server ?? [], force: options.force === true };
  let found: Rebuild = { changes: [], decisions: [] };
  return session.edit({
    allowMissing: true,
    allowCorrupt: true,
    ask: true,
    unchanged: 'the metadata matches what runs',
    plan: async (stored, exists) => (found = await planRebuild(cluster, { stored, exists }, request)).changes,
    preview: (screen, { after }) => `${rebuildView(screen, after, found.decisions)}\n`,
    json: ({ changes, after }) => ({
      changes: withoutDumps(changes),
      /** With `proxies` and `sentinels`, the result. */
      groups: after.groups.map(({ id, servers }) => ({
        id,
        servers: servers.map(({ server }) => server),
        slots: formatSlots(slotsOwnedBy(after, id)),
      })),
      proxies: after.proxies.map(({ admin_addr }) => admin_addr),
      sentinels: after.sentinels.servers ?? [],
      /** One for each doubt about some slots. */
      decisions: found.decisions,
    }),
  });
}

function collectAddresses(text: string, earlier: string[] = []): string[] {
  return [...earlier, ...parseAddressList(text).map(formatAddress)];
}

type WithoutDump<Each> = Each extends { dump: Dump } ? Omit<Each, 'dump'> : Each;

/** A dump is too long for a result. */
function withoutDumps(changes: readonly Change[]): WithoutDump<Change>[] {
  return changes.map((change) => ('dump' in change ? { kind: change.kind, product: change.product } : change));
}

async function convert(session: Session, _options: object, file: string): Promise<Result> {
  return printed(convertCodis2Dump(await readInputFile(file, session.terminal.io, MAX_DUMP_BYTES), inputName(file)));
}

/** With `--json` the document only gains `ok`, so either form can be restored. */
function printed(document: object): Result {
  return {
    /** A [dump](../configuration.md), in Codis's own format. `config restore` takes it with or without `ok`. */
    json: { ...document },
    text: () => escapeControls(formatCodisJson(document)),
    verbatim: true,
  };
}
