/** Opens the metadata store on the coordinator that the settings name. */
import { parseAddressList } from '../model/address.js';
import type { Address } from '../model/address.js';
import { hasCode, usage } from '../model/errors.js';
import type { LockOwner } from '../model/lock-owner.js';
import type { CoordinatorSettings } from '../model/settings.js';
import { coordinatorLost } from './client.js';
import type { Client } from './client.js';
import { readJodis, readJsonTree, readSiblings } from './foreign-nodes.js';
import { parseLockNode, sameOwner } from './lock-node.js';
import { codis2Path, journalLockPath, lockPath, ROOT } from './paths.js';
import { Records } from './records.js';
import type { Store, Writer } from './store.js';
import { readGroups, readTree } from './tree.js';
import { LockedProduct } from './writer.js';

/** Connects on first use. A malformed address is a usage error. */
export function openStore(coordinator: CoordinatorSettings, timeoutMs: number): Store {
  const open = connectorFor(coordinator, timeoutMs);
  let connection: Promise<Client> | undefined;
  let isClosed = false;

  /** Callers that arrive together share one attempt. */
  async function connect(): Promise<Client> {
    // A read that was cut short by `close` would try again, and its session would keep the process alive.
    if (isClosed) throw coordinatorLost('the coordinator', 'the connection was closed');
    const attempt = (connection ??= open());
    const forget = (): void => void (connection === attempt && (connection = undefined));
    try {
      const client = await attempt;
      if (!client.ended) return client;
    } catch (error) {
      forget();
      throw error;
    }
    forget();
    return connect();
  }

  /** A connection can die unnoticed while idle, so `read` is retried once on a new one. It must be safe to repeat. */
  async function withClient<T>(read: (client: Client) => Promise<T>): Promise<T> {
    const reused = connection !== undefined;
    const client = await connect();
    try {
      return await read(client);
    } catch (error) {
      if (!reused || !client.ended || !hasCode(error, 'coordinator-lost')) throw error;
      return read(await connect());
    }
  }

  function readOwner(path: string): Promise<LockOwner | undefined> {
    return withClient(async (client) => {
      const node = await client.read(path);
      return node && parseLockNode(node.data, client.locksLapse);
    });
  }

  return {
    listProducts: () => withClient(async (client) => ((await client.list(ROOT)) ?? []).sort()),
    async load(product, onlySlots) {
      const { topology, exists } = await withClient((client) => readTree(client, product, onlySlots));
      return exists ? topology : undefined;
    },
    readSiblings: (product) => withClient((client) => readSiblings(client, product)),
    loadCodis2: (product) => withClient((client) => readJsonTree(client, codis2Path(product))),
    readGroups: (product) => withClient((client) => readGroups(client, product)),
    readJodis: (product) => withClient((client) => readJodis(client, product)),
    readLock: (product) => readOwner(lockPath(product)),
    readJournalLock: (product) => readOwner(journalLockPath(product)),
    async removeLock(product, owner) {
      const client = await connect();
      const node = await client.read(lockPath(product));
      if (node === undefined || !sameOwner(parseLockNode(node.data, client.locksLapse), owner)) return false;
      return client.removeLock(lockPath(product), node.data);
    },
    tryLock: (product, caller) => tryToLock(new LockedProduct(connect, product, caller)),
    tryLockJournal: (product, caller) =>
      tryToLock(new LockedProduct(connect, product, caller, journalLockPath(product))),
    records: (product) => new Records(withClient, product),
    async close() {
      const last = connection;
      [connection, isClosed] = [undefined, true];
      await last?.then((client) => client.close()).catch(() => {});
    },
  };
}

async function tryToLock(writer: Writer): Promise<Writer | undefined> {
  try {
    return (await writer.recover()) ? writer : undefined;
  } catch (error) {
    await writer.release();
    throw error;
  }
}

const ZOOKEEPER_PORT = 2181;
const ETCD_PORT = 2379;
/** `USER:PASSWORD@`, but not `HOST:PORT/` and a chroot with an `@` in it. */
const LEADING_CREDENTIALS = /^\s*(\w+:\/\/)?[^:/,[]*:(?!\d+\s*[,/]).*@/s;

/** Checks a coordinator's settings at once, and loads and connects its client only when asked. */
export function connectorFor(coordinator: CoordinatorSettings, timeoutMs: number): () => Promise<Client> {
  const { address } = coordinator;
  if (coordinator.kind === 'filesystem') {
    if (address.trim() === '') throw usage('bad-address', 'the folder of the filesystem coordinator is empty');
    return async () => (await import('./filesystem.js')).openFilesystem(address);
  }
  const auth = coordinator.auth || undefined;
  if (auth !== undefined && auth.indexOf(':') < 1) {
    throw usage('bad-coordinator-auth', `the credentials for ${coordinator.kind} must have the form USER:PASSWORD`);
  }
  // Before the list is cut at commas and slashes, which would put half a password in a message.
  if (LEADING_CREDENTIALS.test(address)) {
    throw usage('bad-address', `the address of ${coordinator.kind} cannot hold a user and password`, {
      hint: `give them as --${coordinator.kind}-auth USER:PASSWORD`,
    });
  }
  if (coordinator.kind === 'etcd') {
    if (/https:\/\//i.test(address)) throw usage('bad-address', 'etcd over TLS is not supported, as in Codis 3.2');
    const hosts = hostsOf(coordinator);
    return async () => (await import('./etcd.js')).openEtcd({ hosts, auth, timeoutMs });
  }
  if (address.includes('://'))
    throw usage('bad-address', 'write ZooKeeper as HOST:PORT[,HOST:PORT][/CHROOT], not a URL');
  const hosts = hostsOf(coordinator);
  const chroot = parseChroot(address.replace(/^[^/]*/, ''));
  return async () => (await import('./zookeeper.js')).connectZooKeeper(hosts, { chroot, auth, timeoutMs });
}

export function hostsOf({ kind, address }: Exclude<CoordinatorSettings, { kind: 'filesystem' }>): Address[] {
  if (kind === 'etcd') return parseAddressList(address.replace(/http:\/\/|\/\s*(?=,|$)/gi, ''), ETCD_PORT);
  return parseAddressList(address.replace(/\/.*/s, ''), ZOOKEEPER_PORT);
}

function parseChroot(text: string): string {
  const chroot = text.trim().replace(/\/$/, '');
  const names = chroot.split('/').slice(1);
  if (names.some((name) => /^\.{0,2}$|[,\p{Cc}]/u.test(name))) {
    throw usage(
      'bad-address',
      'what follows the hosts is not a chroot: write one path, such as /codis, after the last',
    );
  }
  return chroot;
}
