import { Option } from 'commander';
import { parseAddress } from '../model/address.js';
import type { Address } from '../model/address.js';
import { usage } from '../model/errors.js';
import { normalizeInput, splitList } from '../model/user-input.js';
import { parseNetwork } from '../serve/allowed-hosts.js';
import type { Network } from '../serve/allowed-hosts.js';
import type { Log } from '../serve/status-cache.js';
import { printable } from '../terminal/printable.js';
import { STREAMED } from '../terminal/terminal.js';
import type { Result, Terminal } from '../terminal/terminal.js';
import type { CliCommand } from './command.js';
import type { Session } from './session.js';
import { DEFAULT_INTERVAL_MS, observationTimeoutMs, parseInterval } from './watch.js';

interface Options {
  readonly listen?: Address;
  readonly allow?: readonly Network[];
  readonly allowHost?: readonly string[];
  readonly readOnly?: boolean;
  readonly interval?: number;
}

const DEFAULT_LISTEN: Address = { host: '127.0.0.1', port: 18080 };

export function define(command: CliCommand): void {
  command
    .description(
      'Run until stopped: bring starting proxies online, free slots that a dead run left locked, record failovers, ' +
        "and serve a page, Prometheus metrics and a dashboard's reads. It keeps no state, and takes the lock only for a change.",
    )
    .addOption(new Option('--listen <addr>', 'HOST:PORT (default: 127.0.0.1:18080)').argParser(parseListen))
    .option(
      '--allow <cidr>',
      "a network whose proxies may join and leave; repeatable (default: loopback and the registered proxies' hosts)",
      listOf(parseNetwork),
    )
    .option('--allow-host <name>', 'another host name by which browsers reach it; repeatable', listOf(parseHostName))
    .option('--read-only', 'change nothing: no watchdog, and no proxy may join')
    .addOption(
      new Option('--interval <duration>', 'the pause between observations (default: 1s)').argParser(parseInterval),
    )
    .example('serve', 'serve --listen 0.0.0.0:18080 --allow 10.0.0.0/24', 'serve --read-only')
    .handle(run);
}

function listOf<Item>(parse: (text: string) => Item): (text: string, earlier?: Item[]) => Item[] {
  return (text, earlier = []) => [...earlier, ...splitList(normalizeInput(text)).map(parse)];
}

/** A port, if one is given, does not count. */
function parseHostName(text: string): string {
  return parseAddress(text, DEFAULT_LISTEN.port).host;
}

/** Port 0 has the system choose one. */
function parseListen(typed: string): Address {
  const text = normalizeInput(typed);
  if (/^:?\d+$/.test(text)) {
    throw usage('bad-address', '--listen takes HOST:PORT', {
      hint: 'for this machine only: --listen 127.0.0.1:PORT; for every interface: --listen 0.0.0.0:PORT',
    });
  }
  return text.endsWith(':0') ? { ...parseAddress(text.replace(/0$/, '1')), port: 0 } : parseAddress(text);
}

async function run(session: Session, options: Options): Promise<Result> {
  const { terminal } = session;
  const { allow = [], allowHost: hostNames = [] } = options;
  const readOnly = options.readOnly === true || session.options.dryRun === true;
  const { serve } = await import('../serve/service.js');
  terminal.jsonLines = true;
  await serve(await session.cluster(), {
    ...{ listen: options.listen ?? DEFAULT_LISTEN, allow, hostNames, readOnly, log: logOn(terminal) },
    ...{ intervalMs: options.interval ?? DEFAULT_INTERVAL_MS, timeoutMs: observationTimeoutMs(session) },
    onListening(address, product) {
      const url = `http://${address}/`;
      terminal.showResult({
        json: { product, address, url, readOnly },
        text: () => `Serving ${printable(product)} at ${url}${readOnly ? ', read-only' : ''}`,
      });
    },
  });
  return STREAMED;
}

function logOn(terminal: Terminal): Log {
  const write = (line: string): void => terminal.show(() => `${new Date().toISOString()} ${printable(line)}`);
  return {
    note: (message) => void (terminal.options.quiet || write(message)),
    warn: (message) => write(`warning: ${message}`),
  };
}
