/** How the commands that copy to or from another deployment name it, and log in there. */
import type { StrayChoice } from '../model/cutover.js';
import { usage } from '../model/errors.js';
import { parseWholeNumber } from '../model/quantities.js';
import { withSite } from '../target/ledger-names.js';
import type { TargetAccess } from '../target/node.js';
import type { CliCommand } from './command.js';
import { readInputBytes } from './input-file.js';
import type { Session } from './session.js';

export interface TargetOptions {
  readonly database?: number;
  readonly strays?: StrayChoice;
  readonly tlsCa?: string;
  readonly tlsCert?: string;
  readonly tlsKey?: string;
  readonly tlsServerName?: string;
  /** The target's user. Set only from a run's record, whose URL has no login. */
  readonly user?: string;
}

export const URL_HELP =
  'HOST:PORT, redis:// or rediss:// of any node, or zookeeper://HOSTS/PRODUCT; the password may be in CODIS_CUTOVER_AUTH';
const MAX_TLS_BYTES = 4 * 1024 * 1024;

export function withTarget(
  command: CliCommand,
  database = "only this database of Codis's; on a cluster it becomes 0",
): CliCommand {
  return withStraysOption(withTlsOptions(withDatabaseOption(command.argument('<url>', URL_HELP), database)));
}

export function withStraysOption(command: CliCommand): CliCommand {
  return command.option('--strays <what>', 'copy or leave the keys on a group that does not own their slot', (text) => {
    if (text === 'copy' || text === 'leave') return text;
    throw usage('usage', '--strays takes copy or leave', { hint: 'codis-admin key strays lists those keys' });
  });
}

export function withDatabaseOption(command: CliCommand, description: string): CliCommand {
  return command.option('--database <n>', description, (text) => parseWholeNumber(text, '--database', 0, 65_535));
}

export function withTlsOptions(command: CliCommand): CliCommand {
  return command
    .option('--tls-ca <file>', 'the authority that signed the certificate of a rediss:// server')
    .option('--tls-cert <file>', 'a client certificate')
    .option('--tls-key <file>', "that certificate's key")
    .option(
      '--tls-server-name <name>',
      "the name to verify in each server's certificate, in place of its address",
      (name) => {
        if (/^[\w.:-]+$/.test(name)) return name;
        throw usage('usage', '--tls-server-name takes a host name', { hint: 'write --tls-server-name cache.example' });
      },
    );
}

export async function accessTo(
  session: Session,
  url: string,
  options: TargetOptions,
  { isReadOnly = session.options.dryRun === true } = {},
): Promise<TargetAccess> {
  const [{ targetAccess }, { readKnownTargets }] = await Promise.all([
    import('../target/node.js'),
    import('../target/known-targets.js'),
  ]);
  const cluster = await session.cluster();
  const read = async (path?: string): Promise<Buffer | undefined> =>
    path === undefined ? undefined : readInputBytes(path, undefined, MAX_TLS_BYTES);
  const certificates = {
    ca: await read(options.tlsCa),
    cert: await read(options.tlsCert),
    key: await read(options.tlsKey),
  };
  const product = session.settings.product ?? (await cluster.backend()).product;
  const { CODIS_CUTOVER_AUTH: auth, CODIS_CUTOVER_COORDINATOR_AUTH: coordinatorAuth } = session.terminal.io.env;
  const access = targetAccess(cluster, product, {
    url,
    auth,
    coordinatorAuth,
    user: options.user,
    certificates,
    serverName: options.tlsServerName,
  });
  const { site, earlier } = await readKnownTargets(cluster, { mayStore: !isReadOnly });
  return { ...access, product: withSite(product, site), earlierTargets: earlier };
}
