/** Follows failovers, as the real proxy does with no help from a dashboard. */
import { Connection } from '../resp.js';

const TIMEOUT_MS = 5000;

async function askForMasters(address) {
  const connection = new Connection(address, { timeoutMs: TIMEOUT_MS });
  try {
    const masters = await connection.call(['SENTINEL', 'MASTERS']);
    return masters.map((list) =>
      Object.fromEntries(list.flatMap((name, at) => (at % 2 ? [] : [[name, list[at + 1]]]))),
    );
  } finally {
    connection.close();
  }
}

/** Addresses by group id, each from the latest epoch. Undefined unless a majority answers. */
async function agreedMasters(servers, product) {
  const answers = (await Promise.allSettled(servers.map(askForMasters))).filter(({ value }) => value !== undefined);
  if (answers.length <= servers.length / 2) return undefined;
  const masters = answers.flatMap(({ value }) => value).sort((a, b) => a['config-epoch'] - b['config-epoch']);
  return Object.fromEntries(
    masters
      .filter(({ name }) => name.replace(/-\d+$/, '') === product)
      .map(({ name, ip, port }) => [name.slice(product.length + 1), `${ip}:${port}`]),
  );
}

/** Calls `onMasters` at first and after each `+switch-master`. Returns the function that ends the watch. */
export function watchSentinels(servers, product, onMasters) {
  const subscriptions = new Map();
  let isWatching = true;

  async function refresh() {
    const masters = await agreedMasters(servers, product);
    if (isWatching && masters !== undefined) onMasters(masters);
  }

  function subscribe(address) {
    if (!isWatching) return;
    const connection = new Connection(address, { onPush: refresh });
    subscriptions.set(address, connection);
    connection.call(['SUBSCRIBE', '+switch-master']).then(refresh, () => {});
    connection.socket.on('close', () => setTimeout(subscribe, 1000, address));
  }

  servers.forEach(subscribe);
  // The real proxy also looks a second time.
  setTimeout(refresh, TIMEOUT_MS);
  return () => {
    isWatching = false;
    subscriptions.forEach((connection) => connection.close());
  };
}
