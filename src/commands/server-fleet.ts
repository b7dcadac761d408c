/** The `server` commands that act on many servers as one: `config`, `slowlog` and `restart`. */
import type { ServerSelection } from '../edit/server-selection.js';
import { normalizeAddress } from '../model/address.js';
import { usage } from '../model/errors.js';
import { counted, parseDuration, parseWholeNumber } from '../model/quantities.js';
import type { Unanswered } from '../model/reports.js';
import { isSecretSetting } from '../model/server-settings.js';
import { parseGroupIds } from '../model/topology.js';
import { normalizeInput } from '../model/user-input.js';
import { settingsView, slowlogView } from '../terminal/servers.js';
import type { Result } from '../terminal/terminal.js';
import type { CliCommand } from './command.js';
import { parseSince } from './history.js';
import { readInputFile } from './input-file.js';
import type { Session } from './session.js';

interface SelectionOptions {
  readonly group?: number[];
  readonly server?: string[];
}

interface SetOptions extends SelectionOptions {
  readonly rewrite?: boolean;
  readonly force?: boolean;
}

interface SlowlogOptions extends SelectionOptions {
  readonly since?: number;
  readonly limit?: number;
}

interface RestartOptions extends SelectionOptions {
  readonly all?: boolean;
  readonly exec: string;
  readonly execTimeout?: number;
  readonly fromStart?: boolean;
}

export function defineFleetCommands(server: CliCommand): void {
  const config = server
    .command('config')
    .description('Read and change the settings of all servers at once.')
    .example('server config get maxmemory');
  withSelectionOptions(config.command('get'))
    .description('Show settings on every server, and mark the values that differ. Passwords are hidden.')
    .argument('<name...>', 'names, or patterns as for CONFIG GET')
    .example('server config get maxmemory maxmemory-policy', "server config get 'repl-*' --group 1")
    .handle(getConfig);
  withSelectionOptions(config.command('set'))
    .description(
      'Change a setting on the replicas and then the masters, and read it back. If one server fails, the others get ' +
        'their old value again.',
    )
    .argument('<name>', 'the setting')
    .argument('<value>', 'its value, or - to read that from stdin')
    .option('--rewrite', 'also store it in each config file, so that it outlasts a restart')
    .option('--force', 'even if it would evict keys, or cut the proxies or replicas off')
    .example('server config set maxmemory 8gb --rewrite', 'server config set appendonly yes --group 1')
    .handle(setConfig);
  withSelectionOptions(server.command('slowlog'))
    .description('Show the slow logs of all servers as one, newest first.')
    .option('--since <when>', 'an age such as 10m or 7d, or a time such as 2026-03-01T09:00Z', parseSince)
    .option('--limit <n>', 'at most this many entries', (text) => parseWholeNumber(text, '--limit', 1))
    .example('server slowlog --since 10m', 'server slowlog --group 2 --limit 20')
    .handle(slowlog);
  withSelectionOptions(server.command('restart'))
    .description(
      'Restart servers one at a time, with no write lost and no client error. A master first hands over to a replica. ' +
        'It stops at the first failure, and the same command goes on from there.',
    )
    .argument('[addr]', "one server's HOST:PORT", normalizeAddress)
    .option('--all', 'every server')
    .requiredOption('--exec <program>', 'restarts the server at CODIS_SERVER_HOST and CODIS_SERVER_PORT; gets no shell')
    .option(
      '--exec-timeout <duration>',
      "bound on the program (default: 5m), and then on the server's return (default: 1m)",
      parseDuration,
    )
    .option('--from-start', 'also restart the servers that an unfinished run has done')
    .example('server restart --all --exec ./restart.sh', 'server restart redis1.example:6379 --exec ./restart.sh')
    .handle(restart);
}

function withSelectionOptions(command: CliCommand): CliCommand {
  return command
    .option('--group <gid>', 'only this group; can be repeated', (text, earlier?: number[]) => [
      ...(earlier ?? []),
      ...parseGroupIds([text]),
    ])
    .option('--server <addr>', 'only this server; can be repeated', (text, earlier?: string[]) => [
      ...(earlier ?? []),
      normalizeAddress(text),
    ]);
}

function selectionOf({ group = [], server = [] }: SelectionOptions): ServerSelection {
  return { groups: group, servers: server };
}

function settingName(text: string): string {
  return normalizeInput(text).toLowerCase();
}

/** What the other servers said is still shown. */
function errorOf([first, ...more]: readonly Unanswered[]):
  { code: 'result-incomplete'; message: string; hint: string } | undefined {
  if (first === undefined) return undefined;
  const message = `the result lacks ${counted(1 + more.length, 'server')}: ${first.message}`;
  return { code: 'result-incomplete', message, hint: 'codis-admin status; or narrow it with --group or --server' };
}

async function getConfig(session: Session, options: SelectionOptions, names: string[]): Promise<Result> {
  const { readServerSettings } = await import('../inspect/servers.js');
  const report = await readServerSettings(await session.cluster(), selectionOf(options), names.map(settingName));
  const error = errorOf(report.unanswered);
  return {
    json: { ok: !error, error, ...report },
    text: (screen) => settingsView(screen, report),
    exitCode: error && 1,
  };
}

async function setConfig(session: Session, options: SetOptions, given: string, text: string): Promise<Result> {
  const { SettingEdit } = await import('../edit/server-settings.js');
  const name = settingName(given);
  const value = text === '-' ? await readValue(session) : text;
  if (isSecretSetting(name)) session.passwords.push(value);
  const { rewrite = false, force = false } = options;
  const edit = new SettingEdit(await session.cluster(), {
    selection: selectionOf(options),
    name,
    value,
    rewrite,
    force,
  });
  return session
    .edit({
      // A move that has filled its target is a likely reason to raise a limit.
      urgent: true,
      ask: force && 'on-terminal',
      unchanged: `each server has that ${name}`,
      plan: (topology) => edit.plan(topology),
      onServers: edit,
    })
    .finally(() => edit.close());
}

/** An empty input is more likely a failed command in a pipe than a wish for no password. */
async function readValue({ terminal }: Session): Promise<string> {
  const value = (await readInputFile('-', terminal.io)).replace(/\r?\n$/, '');
  if (value !== '') return value;
  throw usage('usage', 'stdin holds no value', { hint: "for an empty value, write '' in place of -" });
}

async function slowlog(session: Session, options: SlowlogOptions): Promise<Result> {
  const { readSlowlogs } = await import('../inspect/servers.js');
  const report = await readSlowlogs(await session.cluster(), selectionOf(options), options.since);
  const entries = report.entries.slice(0, options.limit);
  const error = errorOf(report.unanswered);
  return {
    json: {
      ok: !error,
      error,
      ...report,
      /** Newest first. */
      entries,
    },
    text: (screen) => slowlogView(screen, entries),
    exitCode: error && 1,
  };
}

async function restart(session: Session, options: RestartOptions, address?: string): Promise<Result> {
  const { all = false, exec, execTimeout, fromStart = false, server = [] } = options;
  const selection = selectionOf({ ...options, server: address === undefined ? server : [address, ...server] });
  if (all === selection.groups.length + selection.servers.length > 0) {
    throw usage('usage', 'name the servers to restart in one way: by address, with --group, or with --all', {
      hint: 'codis-admin server restart --help',
    });
  }
  if (execTimeout === 0)
    throw usage('bad-duration', '--exec-timeout must be above 0', { hint: 'codis-admin server restart --help' });
  const { RollingRestart } = await import('../edit/restart.js');
  const cluster = await session.cluster();
  const { env } = session.terminal.io;
  const rolling = await RollingRestart.open(cluster, { selection, exec, env, timeoutMs: execTimeout, fromStart });
  return session.edit({
    ask: true,
    exclusive: true,
    unchanged: 'no server is left to restart',
    plan: (topology) => rolling.plan(topology),
    onServers: rolling,
    json: () => ({
      /** The servers that an unfinished run had restarted. */
      skipped: rolling.skipped,
    }),
  });
}
