/** Reshards two throwaway Redis servers with the real commands. */
import { spawnSync } from 'node:child_process';
import chalk from 'chalk';
import type { CoordinatorSettings } from '../src/model/settings.js';
import {
  CLI_PATH,
  cleanEnv,
  coordinatorEnv,
  coordinatorOf,
  DATABASES,
  expectKeysInPlace,
  loadMixedKeys,
  loadTopology,
  type Server,
  snapshot,
  startRedis,
  stopAll,
} from '../test/support/index.js';

const PRODUCT = 'orders';
const KEY_COUNT = 20_000;

function explain(text: string): void {
  console.log(chalk.dim(`\n# ${text}`));
}

function showCommand(line: string): void {
  console.log(chalk.bold(`$ ${line}`));
}

async function countKeys(server: Server): Promise<number> {
  const counts = await Promise.all(DATABASES.map((db) => server.client(db).dbsize()));
  return counts.reduce((sum, count) => sum + count);
}

async function reshard(coordinator: CoordinatorSettings, first: Server, second: Server): Promise<void> {
  const variables = { ...coordinatorEnv(coordinator), CODIS_PRODUCT: PRODUCT };
  const env = cleanEnv({ ...variables, NO_COLOR: process.env.NO_COLOR });
  function codisAdmin(line: string): void {
    showCommand(`codis-admin ${line}`);
    const { status } = spawnSync(process.execPath, [CLI_PATH, ...line.split(' ')], { env, stdio: 'inherit' });
    if (status !== 0) throw new Error(`"codis-admin ${line}" exited with ${status}`);
  }

  explain('Create a product with two groups, and give every slot to the first.');
  showCommand(
    `export ${Object.entries(variables)
      .map((variable) => variable.join('='))
      .join(' ')}`,
  );
  codisAdmin(`product create ${PRODUCT}`);
  codisAdmin('group add 1 2');
  codisAdmin(`server add ${first.address} --group 1`);
  codisAdmin(`server add ${second.address} --group 2`);
  codisAdmin('slot-init --from 0 --to 1023 --group 1');

  explain(`Load ${KEY_COUNT} keys of every type into databases ${DATABASES.join(', ')} of ${first.address}.`);
  await loadMixedKeys(first, KEY_COUNT, { streams: true });
  const before = await snapshot([first]);

  explain('Move half of the slots, with their keys.');
  codisAdmin('slot-migrate --from 0 --to 511 --source 1 --target 2');
  codisAdmin('status');

  explain('Read every key back.');
  await expectKeysInPlace({ servers: [first, second], topology: () => loadTopology(coordinator, PRODUCT) }, before);
  const moved = await countKeys(second);
  if (moved === 0) throw new Error('no key reached group 2');
  const counts = `${await countKeys(first)} on group 1 and ${moved} on group 2`;
  console.log(`All ${before.size} keys are unchanged, each on the group that owns its slot: ${counts}.`);
}

try {
  const kind = process.argv.includes('--zookeeper') ? 'zookeeper' : 'filesystem';
  explain(`Start two Redis servers ${kind === 'zookeeper' ? 'and ZooKeeper ' : ''}on loopback.`);
  await reshard(...(await Promise.all([coordinatorOf(kind), startRedis(), startRedis()])));
} catch (error) {
  console.error(`The demo failed: ${(error as Error).message}`);
  process.exitCode = 1;
} finally {
  explain('Stop the servers and delete their files.');
  await stopAll();
}
