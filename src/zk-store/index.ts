import { hasCode } from '../model/errors.js';
import type { LockOwner } from '../model/lock-owner.js';
import type { CoordinatorSettings } from '../model/settings.js';
import type { Client } from './client.js';
import { connectorFor } from './connector.js';
import { readJsonTree, readSiblings } from './foreign-nodes.js';
import { readJodis } from './jodis.js';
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

  /** Callers that arrive together share one attempt. */
  async function connect(): Promise<Client> {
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

  /** A connection can die unnoticed while idle. Reading again on a new one is harmless. */
  async function reading<T>(read: (client: Client) => Promise<T>): Promise<T> {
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
    return reading(async (client) => {
      const node = await client.read(path);
      return node && parseLockNode(node.data, client.locksLapse);
    });
  }

  return {
    listProducts: () => reading(async (client) => ((await client.list(ROOT)) ?? []).sort()),
    async load(product, onlySlots) {
      const { topology, exists } = await reading((client) => readTree(client, product, onlySlots));
      return exists ? topology : undefined;
    },
    readSiblings: (product) => reading((client) => readSiblings(client, product)),
    loadCodis2: (product) => reading((client) => readJsonTree(client, codis2Path(product))),
    readGroups: (product) => reading((client) => readGroups(client, product)),
    readJodis: (product) => reading((client) => readJodis(client, product)),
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
    records: (product) => new Records(reading, product),
    async close() {
      const last = connection;
      connection = undefined;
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
