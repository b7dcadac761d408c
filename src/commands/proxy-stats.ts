import { readTraffic } from '../inspect/traffic.js';
import { normalizeProxyName } from '../model/address.js';
import { parseDuration } from '../model/quantities.js';
import type { Result } from '../terminal/terminal.js';
import { trafficView } from '../terminal/traffic.js';
import type { CliCommand } from './command.js';
import type { Session } from './session.js';

export function defineStats(proxy: CliCommand): void {
  proxy
    .command('stats')
    .description('Show calls, failures and mean latency, by proxy and by command.')
    .argument('[proxy]', 'its address, token or id; every proxy by default', normalizeProxyName)
    .option(
      '--duration <duration>',
      "count only what happens in this time, not since each proxy's start",
      parseDuration,
    )
    .example('proxy stats', 'proxy stats --duration 10s')
    .handle(stats);
}

async function stats(session: Session, { duration }: { duration?: number }, proxy?: string): Promise<Result> {
  const report = await readTraffic(await session.cluster(), { proxy, durationMs: duration });
  return { json: { ...report }, text: (screen) => trafficView(screen, report) };
}
