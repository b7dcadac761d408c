/** Runs `serve` on a throwaway cluster, with traffic, a slow move and spare parts to add, until it is stopped. */
import { randomBytes } from 'node:crypto';
import { coordinatorEnv, startProxy, startRedis, startServe, stopAll, tokenFile } from '../test/support/index.js';
import { SLOTS_TO_MOVE, startShowcase } from './showcase.js';

const KEYS_PER_SECOND = 50;

async function demo(): Promise<void> {
  console.log('Starting nine Redis servers and three proxies on loopback, with keys and traffic.');
  const cluster = await startShowcase(process.argv.includes('--zookeeper') ? 'zookeeper' : 'filesystem');
  const token = randomBytes(12).toString('hex');
  const tokenPath = tokenFile(token);
  const [serve, server, proxy] = await Promise.all([
    startServe(cluster, '--token-file', tokenPath),
    startRedis(),
    startProxy({ product: cluster.product }),
  ]);
  // Only one move, since it holds the product's lock, which most of the reader's own changes need.
  const pace = ['--rate', KEYS_PER_SECOND, '--batch', 8, '--reason', 'the demo'];
  cluster.spawn('slot-migrate', '--slots', SLOTS_TO_MOVE, '--target', 4, ...pace);
  const variables = Object.entries({ ...coordinatorEnv(cluster.coordinator), CODIS_PRODUCT: cluster.product });
  console.log(`
The page:    ${serve.url}
The token:   ${token}
The metrics: ${serve.url}metrics

Sign in with the token, and try these:
  1. Pause and resume the move. Set its rate to "none" to let it finish.
  2. Add the spare proxy ${proxy.adminAddress}, and promote a replica.
  3. Add group 5, add the spare server ${server.address} to it, and rebalance.
  4. Pick slots on the map and move them, or drain a group.

To steer the move from another terminal:`);
  console.log(`  export ${variables.map((variable) => variable.join('=')).join(' ')}`);
  console.log('  node dist/bin/codis-admin.js move pause\n\nCtrl-C stops everything, and deletes its files.');
  console.log(`To see the cluster and the page without serve: kill ${serve.pid}`);
  const { stderr } = await serve.done;
  console.log(`\n${stderr}serve has ended, and the cluster goes on. To start it again, after the export above:`);
  console.log(`  node dist/bin/codis-admin.js serve --listen ${serve.address} --token-file ${tokenPath}`);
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
