/** Restores the server settings that a killed move or cutover had changed in order to follow writes. */
import type { Context } from '../clients/context.js';
import { messageOf } from '../model/errors.js';
import { endsWithin } from '../model/stop.js';
import type { Topology } from '../model/topology.js';
import { hasSettingsRecord, restoreSettings } from '../transfer/feeds/settings.js';

/** A hung server is left for the next command, so that it does not delay this one. */
const PROBE_TIMEOUT_MS = 1000;

/** Never fails. */
export async function restoreLeftSettings(context: Context, topology: Topology | undefined): Promise<void> {
  const { remotes, report } = context;
  const found: { address: string; isMaster: boolean }[] = [];
  const probes = (topology?.groups ?? [])
    .flatMap(({ servers }) => servers)
    .map(async ({ server: address }) => {
      if (await hasSettingsRecord(await remotes.server(address))) found.push(await remotes.info(address));
    });
  await endsWithin(Promise.allSettled(probes), PROBE_TIMEOUT_MS);
  // A master that has been demoted reads its record from its successor, which deletes it.
  for (const { address } of found.toSorted((a, b) => Number(a.isMaster) - Number(b.isMaster))) {
    try {
      const names = await restoreSettings(remotes, address);
      if (names.length > 0) report.note(`put back ${names.join(', ')} on ${address}, which an earlier run had changed`);
    } catch (error) {
      report.warn(`${messageOf(error)}; it keeps the settings that an earlier run changed`);
    }
  }
}
