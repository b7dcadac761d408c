import { createRequire } from 'node:module';
import { CliCommand } from './command.js';

interface TopLevelCommand {
  readonly name: string;
  readonly summary: string;
  /** `buildTree` is for `completion`, which describes every command. */
  readonly load: () => Promise<{ define(command: CliCommand, buildTree: () => Promise<CliCommand>): void }>;
}

/** The top-level commands, in the order of the help. */
const COMMANDS: readonly TopLevelCommand[] = [
  { name: 'status', summary: 'show the cluster on one screen', load: () => import('./status.js') },
  { name: 'check', summary: 'find problems, and mend the safe ones', load: () => import('./check.js') },
  { name: 'slot-migrate', summary: 'move slots with their keys', load: () => import('./slot-migrate.js') },
  { name: 'move', summary: 'watch, pace, pause and stop a move under way', load: () => import('./move.js') },
  { name: 'slot-init', summary: 'assign slots without moving keys', load: () => import('./slot-init.js') },
  { name: 'rebalance', summary: 'even out the groups by slots, keys or memory', load: () => import('./rebalance.js') },
  { name: 'plan', summary: 'show how the cluster differs from a file', load: () => import('./plan.js') },
  { name: 'apply', summary: 'bring the cluster to a file', load: () => import('./apply.js') },
  { name: 'export', summary: 'print the cluster as a file', load: () => import('./export.js') },
  { name: 'product', summary: 'create, list and remove products', load: () => import('./product.js') },
  { name: 'group', summary: 'add, list, drain and remove groups', load: () => import('./group.js') },
  { name: 'server', summary: 'add, promote, configure, restart and remove servers', load: () => import('./server.js') },
  { name: 'proxy', summary: 'add, list, resync and remove proxies', load: () => import('./proxy.js') },
  { name: 'sentinel', summary: 'add, list, resync and remove sentinels', load: () => import('./sentinel.js') },
  { name: 'slots', summary: 'show the owner, state and keys of slots', load: () => import('./slots.js') },
  {
    name: 'key',
    summary: 'locate keys; find big, hot and stray ones; count by prefix',
    load: () => import('./key.js'),
  },
  { name: 'backup', summary: 'back up and restore keys', load: () => import('./backup.js') },
  { name: 'config', summary: 'dump, restore, rebuild and convert metadata', load: () => import('./config.js') },
  { name: 'lock', summary: "show and remove a product's lock", load: () => import('./lock.js') },
  { name: 'history', summary: 'show who changed what', load: () => import('./history.js') },
  { name: 'serve', summary: 'stand in for the dashboard, with a page and metrics', load: () => import('./serve.js') },
  { name: 'cutover', summary: 'leave Codis for Redis Cluster', load: () => import('./cutover.js') },
  { name: 'completion', summary: 'print a completion script for a shell', load: () => import('./completion.js') },
];

const ROOT_FOOTER =
  '\nEvery command takes these options, and has its own --help. Lines written for\n' +
  "Codis 3.2's own codis-admin, such as --dashboard=ADDR --list-group, work too.\n" +
  'More: man codis-admin';
const COMMAND_FOOTER =
  '\nEvery command also takes --zookeeper, --product, --json, --dry-run and more:\nsee codis-admin --help.';

/** The command tree. Only the commands among `words` are loaded, to start fast; without `words`, all are. */
export async function buildProgram(words?: readonly string[]): Promise<CliCommand> {
  const { version } = createRequire(import.meta.url)('codis-admin/package.json') as { version: string };
  const program = new CliCommand('codis-admin')
    .description('Administer and reshard a Codis 3.2 cluster.')
    .option('--zookeeper <hosts>', 'ZooKeeper, as HOST:PORT,...[/chroot] (CODIS_ZOOKEEPER)')
    .option('--zookeeper-auth <user:password>', 'its digest credentials (CODIS_ZOOKEEPER_AUTH)')
    .option('--etcd <hosts>', 'etcd, through its v2 API (CODIS_ETCD)')
    .option('--etcd-auth <user:password>', 'its credentials (CODIS_ETCD_AUTH)')
    .option('--filesystem <dir>', 'a folder as the coordinator (CODIS_FILESYSTEM)')
    .option('--dashboard <addr>', 'a running dashboard, in place of a coordinator (CODIS_DASHBOARD)')
    .option('--product <name>', 'the product (CODIS_PRODUCT)')
    .option('--auth <password>', 'its product_auth (CODIS_AUTH)')
    .option('--user <name>', 'the ACL user on Redis and Valkey (CODIS_USER)')
    .option('-c, --config <file>', 'a Codis dashboard.toml (CODIS_CONFIG)')
    .option('--json', 'print one JSON document, for failures too')
    .option('--dry-run', 'run every check, print the changes, and make none')
    .option('-y, --yes', 'answer the confirmation')
    .option('--reason <text>', 'why, for the lock and the history')
    .option('--timeout <duration>', 'bound on one network call (default: 5s)')
    .option('--lock-timeout <duration>', "bound on waiting for the product's lock (default: 15s)")
    .option('-q, --quiet', 'print no progress and no notes')
    .option('-v, --verbose', 'print each step, and stack traces')
    .option('--no-color', 'print no colour (NO_COLOR)')
    .version(version)
    .addHelpText('afterAll', ({ command }) => (command.parent === null ? ROOT_FOOTER : COMMAND_FOOTER))
    .example('--zookeeper zk1.example:2181 --product orders status', 'slot-migrate --help');
  for (const { name, summary, load } of COMMANDS) {
    const command = program.command(name).summary(summary);
    if (words?.includes(name) ?? true) (await load()).define(command, buildProgram);
  }
  return program;
}
