import { formatCodisJson } from '../model/codis-json.js';
import type { Dump } from '../model/dump.js';
import { convertCodis2Dump } from '../formats/codis2-dump.js';
import { dumpDocument, MAX_DUMP_BYTES, parseDump } from '../formats/dump-file.js';
import { planRestore } from '../plan/restore.js';
import { escapeControls } from '../terminal/printable.js';
import type { Result } from '../terminal/terminal.js';
import type { CliCommand } from './command.js';
import { inputName, readInputFile } from './input-file.js';
import type { Session } from './session.js';

export function define(config: CliCommand): void {
  config.description("Back up and restore a product's metadata, as JSON.").example('config dump > orders.json');
  config
    .command('dump')
    .description("Print the product's metadata.")
    .option('--codis2', 'of a Codis 2 product, for config convert')
    .example('config dump > orders.json')
    .handle(dump);
  config
    .command('restore')
    .description('Write a dump into a product that is new or empty. Servers and proxies are not touched.')
    .argument('<file>', 'the dump, or - for stdin')
    .example('config restore orders.json')
    .handle(restore);
  config
    .command('convert')
    .description('Print a Codis 2 dump in the form that config restore takes.')
    .argument('<file>', 'the output of config dump --codis2, or - for stdin')
    .example('config convert codis2.json > orders.json')
    .handle(convert);
}

async function dump(session: Session, { codis2 }: { codis2?: boolean }): Promise<Result> {
  const { readCodis2Dump, readDump } = await import('../cluster/inspect/dump.js');
  const cluster = await session.cluster();
  return printed(codis2 ? await readCodis2Dump(cluster) : dumpDocument(await readDump(cluster)));
}

async function restore(session: Session, _options: object, file: string): Promise<Result> {
  return restoreDump(
    session,
    parseDump(await readInputFile(file, session.terminal.io, MAX_DUMP_BYTES), inputName(file)),
  );
}

export function restoreDump(session: Session, dump: Dump): Promise<Result> {
  return session.edit({
    allowMissing: true,
    unchanged: 'the product already matches the dump',
    plan: (topology, exists) => planRestore(topology, exists, dump),
    // Without the dump itself, which the caller has.
    json: ({ changes, before }) => ({ changes: changes.map(({ kind }) => ({ kind, product: before.product })) }),
  });
}

async function convert(session: Session, _options: object, file: string): Promise<Result> {
  return printed(convertCodis2Dump(await readInputFile(file, session.terminal.io, MAX_DUMP_BYTES), inputName(file)));
}

/** With `--json` the document only gains `ok`, so either form can be restored. */
function printed(document: object): Result {
  return { json: { ...document }, text: () => escapeControls(formatCodisJson(document)) };
}
