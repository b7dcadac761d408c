/** Reshards two throwaway Redis servers with the real commands. */
import type { CoordinatorSettings } from '../src/model/settings.js';
import {
  coordinatorEnv,
  coordinatorOf,
  DATABASES,
  expectKeysInPlace,
  loadMixedKeys,
  loadTopology,
  type Server,
  snapshot,
  startRedis,
} from '../test/support/index.js';
import { explain, runDemo, showAndRun, showCommand } from './narration.js';

const PRODUCT = 'orders';
const KEY_COUNT = 20_000;

async function countKeys(server: Server): Promise<number> {
  const counts = await Promise.all(DATABASES.map((db) => server.client(db).dbsize()));
  return counts.reduce((sum, count) => sum + count);
}

async function reshard(coordinator: CoordinatorSettings, first: Server, second: Server): Promise<void> {
  const variables = { ...coordinatorEnv(coordinator), CODIS_PRODUCT: PRODUCT };
  const codisAdmin = (line: string): Promise<void> => showAndRun(variables, line);

  explain('Create a product with two groups, and give every slot to the first.');
  showCommand(
    `export ${Object.entries(variables)
      .map((variable) => variable.join('='))
      .join(' ')}`,
  );
  await codisAdmin(`product create ${PRODUCT}`);
  await codisAdmin('group add 1 2');
  await codisAdmin(`server add ${first.address} --group 1`);
  await codisAdmin(`server add ${second.address} --group 2`);
  await codisAdmin('slot-init --from 0 --to 1023 --group 1');

  explain(`Load ${KEY_COUNT} keys of every type into databases ${DATABASES.join(', ')} of ${first.address}.`);
  await loadMixedKeys(first, KEY_COUNT, { streams: true });
  const before = await snapshot([first]);

  explain('Move half of the slots, with their keys.');
  await codisAdmin('slot-migrate --from 0 --to 511 --source 1 --target 2');
  await codisAdmin('status');

  explain('Read every key back.');
  await expectKeysInPlace({ servers: [first, second], topology: () => loadTopology(coordinator, PRODUCT) }, before);
  const moved = await countKeys(second);
  if (moved === 0) throw new Error('no key reached group 2');
  const counts = `${await countKeys(first)} on group 1 and ${moved} on group 2`;
  console.log(`All ${before.size} keys are unchanged, each on the group that owns its slot: ${counts}.`);
}

await runDemo(async () => {
  const kind = process.argv.includes('--zookeeper') ? 'zookeeper' : 'filesystem';
  explain(`Start two Redis servers ${kind === 'zookeeper' ? 'and ZooKeeper ' : ''}on loopback.`);
  await reshard(...(await Promise.all([coordinatorOf(kind), startRedis(), startRedis()])));
});
