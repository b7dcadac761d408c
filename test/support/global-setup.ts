/** Runs once, before all test files. */
import { execFileSync } from 'node:child_process';
import { once } from 'node:events';
import { createServer } from 'node:http';
import { join } from 'node:path';
import { stopAll, tempDir } from './cleanup.js';
import { startZooKeeper } from './coordinators.js';
import type { Daemon } from './daemon.js';
import { HOST, reservePort } from './ports.js';
import { projectRoot } from './programs.js';

export default async function setUp(): Promise<() => Promise<void>> {
  const tsc = join(projectRoot, 'node_modules/typescript/bin/tsc');
  execFileSync(process.execPath, [tsc, '--noCheck', '--incremental', '--tsBuildInfoFile', 'dist/.tsbuildinfo'], {
    cwd: projectRoot,
    stdio: 'inherit',
  });
  execFileSync(process.execPath, [join(projectRoot, 'scripts/build-page.js')], { stdio: 'inherit' });

  process.env.TEST_USED_PORTS = tempDir();

  // Test files ask here for the shared ZooKeeper, so that a run that needs none starts no JVM.
  let zooKeeper: Promise<Daemon> | undefined;
  const lender = createServer((_, response) => {
    (zooKeeper ??= startZooKeeper()).then(
      ({ address }) => response.end(address),
      (error) => response.writeHead(500).end(String(error)),
    );
  });
  const port = await reservePort();
  await once(lender.listen(port, HOST), 'listening');
  process.env.TEST_ZOOKEEPER_LENDER = `${HOST}:${port}`;

  return async () => {
    lender.close();
    await stopAll();
  };
}
