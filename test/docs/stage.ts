/** Real processes behind a runbook's example hosts, and a shell that runs its blocks against them. */
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { writeFileSync } from 'node:fs';
import { delimiter, join } from 'node:path';
import { text } from 'node:stream/consumers';
import { stringify } from 'smol-toml';
import { shellWord } from '../../src/model/shell.js';
import { signalGroup, supervise } from '../support/cleanup.js';
import { CLI_PATH, type Cluster, cleanEnv, type Daemon, onCleanup, tempDir } from '../support/index.js';

/** What each example address stands for, as in `{ 'redis1.example:6379': '127.0.0.1:40001' }`. */
export type Hosts = Record<string, string>;

export function hostsOf({ coordinator, servers, proxies }: Cluster, dashboard?: Daemon): Hosts {
  return Object.fromEntries([
    ...(coordinator.kind === 'zookeeper' ? [['zk1.example:2181', coordinator.address]] : []),
    ...(dashboard ? [['dash.example:18080', dashboard.address]] : []),
    ...servers.map(({ address }, index) => [`redis${index + 1}.example:6379`, address]),
    ...proxies.flatMap(({ adminAddress, proxyAddress }, index) => [
      [`proxy${index + 1}.example:11080`, adminAddress],
      [`proxy${index + 1}.example:19000`, proxyAddress],
    ]),
  ]);
}

/** Throws if any host is left that the test did not start, so that no command is ever aimed at one. */
export function withRealHosts(code: string, hosts: Hosts): string {
  const address = /[a-z\d][\w.-]*:\d{4,5}\b|[\w.-]*\.example\b/gi;
  return code.replace(address, (name) => {
    if (hosts[name] === undefined) throw new Error(`no process of the test stands for ${name}`);
    return hosts[name];
  });
}

/** A line that ends in `# exits N` must exit so. Every other must exit 0. */
function withExitChecks(code: string): string {
  return code.replace(/^(.*?) +# exits (\d+).*$/gm, 'code=0; $1 || code=$$?; [ $$code -eq $2 ]');
}

/** What the reader has put in the folder, by name. */
export type Files = Record<string, string>;

/** Blocks share a folder and their exported variables, as they would in one terminal. Each gives its output. */
export function openShell(
  { product, coordinator }: Cluster,
  hosts: Hosts,
  files: Files = {},
): (code: string) => Promise<string> {
  const cwd = tempDir();
  for (const [name, content] of Object.entries(files)) writeFileSync(join(cwd, name), content, { mode: 0o700 });
  const bin = tempDir();
  const launcher = `#!/bin/sh\nexec ${shellWord(process.execPath)} ${shellWord(CLI_PATH)} "$@"\n`;
  writeFileSync(join(bin, 'codis-admin'), launcher, { mode: 0o755 });
  const config = { coordinator_name: coordinator.kind, coordinator_addr: coordinator.address, product_name: product };
  writeFileSync(join(cwd, 'dashboard.toml'), stringify(config));
  writeFileSync(join(cwd, '.exports'), '');
  const env = cleanEnv({ PATH: `${bin}${delimiter}${process.env.PATH}` });

  return async (code) => {
    const lines = withExitChecks(withRealHosts(code, hosts).replace(/\borders\b/g, product));
    const script = `exec 2>&1\n. ./.exports\nset -euxo pipefail\n${lines}\nset +x\nexport -p > .exports`;
    const shell = spawn('bash', ['-c', script], { cwd, env, detached: true, stdio: ['ignore', 'pipe', 'inherit'] });
    supervise(shell);
    onCleanup(() => signalGroup(shell.pid ?? 0, 'SIGKILL'));
    const [output, [exitCode]] = await Promise.all([text(shell.stdout), once(shell, 'close')]);
    // redis-cli exits 0 on an error reply.
    if (exitCode !== 0 || /^ERR /m.test(output)) throw new Error(`a block failed, with exit ${exitCode}:\n${output}`);
    return output;
  };
}
