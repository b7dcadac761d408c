/** Runs `serve` on a throwaway cluster, with traffic and a slow move, until it is stopped. */
import { coordinatorEnv, startServe, stopAll } from '../test/support/index.js';
import type { Cluster } from '../test/support/index.js';
import { SLOTS_TO_MOVE, startShowcase } from './showcase.js';

const KEYS_PER_SECOND = 50;

/** Ends early if the reader stops a move from another terminal. */
async function moveBackAndForth(cluster: Cluster): Promise<void> {
  for (let target = 4; ; target = target === 4 ? 1 : 4) {
    const pace = ['--rate', KEYS_PER_SECOND, '--batch', 8, '--reason', 'the demo'];
    const { code } = await cluster.spawn('slot-migrate', '--slots', SLOTS_TO_MOVE, '--target', target, ...pace).done;
    if (code !== 0) return;
  }
}

async function demo(): Promise<void> {
  console.log('Starting eight Redis servers and two proxies on loopback, with keys and traffic.');
  const cluster = await startShowcase(process.argv.includes('--zookeeper') ? 'zookeeper' : 'filesystem');
  const serve = await startServe(cluster);
  void moveBackAndForth(cluster);
  const variables = Object.entries({ ...coordinatorEnv(cluster.coordinator), CODIS_PRODUCT: cluster.product });
  console.log(
    `\nThe page:    ${serve.url}\nThe metrics: ${serve.url}metrics\n\nTo steer the move from another terminal:`,
  );
  console.log(`  export ${variables.map((variable) => variable.join('=')).join(' ')}`);
  console.log('  node dist/bin/codis-admin.js move pause\n\nCtrl-C stops everything, and deletes its files.');
  console.log(`To see the cluster and the page without serve: kill ${serve.pid}`);
  const { stderr } = await serve.done;
  console.log(`\n${stderr}serve has ended, and the cluster goes on. To start it again, after the export above:`);
  console.log(`  node dist/bin/codis-admin.js serve --listen ${serve.address}`);
}

const stopped = new Promise((resolve) => ['SIGINT', 'SIGTERM', 'SIGHUP'].forEach((name) => process.on(name, resolve)));
try {
  await Promise.race([demo().then(() => stopped), stopped]);
} catch (error) {
  console.error(`The demo failed: ${(error as Error).message}`);
  process.exitCode = 1;
}
await stopAll();
// A start that a signal cut short would otherwise go on.
process.exit();
