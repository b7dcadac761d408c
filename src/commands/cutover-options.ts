/** The options that the `cutover` commands share. */
import type { TargetAccess } from '../cutover/target/node.js';
import { normalizeAddress } from '../model/address.js';
import { usage } from '../model/errors.js';
import { parseDuration, parseWholeNumber } from '../model/quantities.js';
import type { StrayChoice } from '../model/cutover-report.js';
import type { RunRecord } from '../model/run.js';
import type { CliCommand } from './command.js';
import { readInputBytes } from './input-file.js';
import type { Session } from './session.js';
import type { PacingOptions } from './slot-options.js';

export interface TargetOptions {
  readonly database?: number;
  readonly strays?: StrayChoice;
  readonly tlsCa?: string;
  readonly tlsCert?: string;
  readonly tlsKey?: string;
  /** Only from a run's record, whose URL has no login. */
  readonly user?: string;
}

export interface SwitchOptions {
  readonly forward?: string;
  readonly maxHold?: number;
}

export interface RunOptions extends TargetOptions, SwitchOptions, PacingOptions {
  readonly switch?: boolean;
  readonly allowEmptied?: boolean;
}

const URL_HELP = 'HOST:PORT, redis:// or rediss://, of any node; the password may be in CODIS_CUTOVER_AUTH';
const FORWARD_HELP = 'after the switch, the proxies send every request there: the target, or a proxy before it';
const MOST_TLS_BYTES = 4 * 1024 * 1024;

export function withTarget(command: CliCommand): CliCommand {
  return command
    .argument('<url>', URL_HELP)
    .option('--database <n>', "only this database of Codis's; on a cluster it becomes 0", (text) =>
      parseWholeNumber(text, '--database', 0, 65_535),
    )
    .option('--strays <what>', 'copy or leave the keys on a group that does not own their slot', (text) => {
      if (text === 'copy' || text === 'leave') return text;
      throw usage('usage', '--strays takes copy or leave', { hint: 'codis-admin key strays lists those keys' });
    })
    .option('--tls-ca <file>', 'the authority that signed the certificate of a rediss:// target')
    .option('--tls-cert <file>', 'a client certificate')
    .option('--tls-key <file>', "that certificate's key");
}

export function withSwitchOptions(command: CliCommand): CliCommand {
  return command
    .option('--forward <addr>', FORWARD_HELP, normalizeAddress)
    .option('--max-hold <duration>', 'how long one try at the switch may hold clients (default: 500ms)', (text) => {
      if (parseDuration(text) > 0) return parseDuration(text);
      throw usage('bad-duration', '--max-hold must be more than 0', { hint: 'write --max-hold 500ms' });
    });
}

export async function accessTo(session: Session, url: string, options: TargetOptions): Promise<TargetAccess> {
  const { targetAccess } = await import('../cutover/target/access.js');
  const cluster = await session.cluster();
  const read = async (path?: string): Promise<Buffer | undefined> =>
    path === undefined ? undefined : readInputBytes(path, undefined, MOST_TLS_BYTES);
  const certificates = {
    ca: await read(options.tlsCa),
    cert: await read(options.tlsCert),
    key: await read(options.tlsKey),
  };
  const product = session.settings.product ?? (await cluster.backend()).product;
  const access = targetAccess(cluster, product, {
    url,
    auth: session.terminal.io.env.CODIS_CUTOVER_AUTH,
    certificates,
  });
  return { ...access, url: { ...access.url, user: access.url.user ?? options.user } };
}

export function recordedOptions(record: RunRecord | undefined): RunOptions {
  const options = (record?.detail.options ?? {}) as RunOptions & { maxHoldMs?: number };
  return { ...options, maxHold: options.maxHoldMs };
}
