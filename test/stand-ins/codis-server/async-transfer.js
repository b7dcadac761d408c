/**
 * Transfers that leave the server free to answer. A batch is copied first, and deleted once the target has
 * acknowledged all of it, so one that is interrupted leaves its keys on both servers.
 */
import { READ_COMMANDS, SLOT_COUNT, slotOf, tagOf, wordSet } from '../keys.js';
import { Connection, Failure, NULL_ARRAY, OK } from '../resp.js';

const SCANS = wordSet('HSCAN SSCAN ZSCAN');
/** Redis 7, unlike the real server, drops a key that expires on arrival without counting it as expired. */
const LEAST_TTL_MS = 200;

/** Lets the target list the connection as the real one does. */
export const LINK_NAME = 'async-transfer';

function chooseBatch(index, slot, size) {
  const batch = new Set();
  for (const key of index.slots[slot]) {
    if (batch.size >= size) break;
    if (!batch.has(key)) for (const member of index.withSameTag(key)) batch.add(member);
  }
  return [...batch];
}

function chooseNamed(index, keys, withTags) {
  const batch = new Set();
  for (const key of keys) {
    if (batch.has(key)) continue;
    const members = withTags ? index.withSameTag(key) : [key].filter(() => index.slots[slotOf(key)].has(key));
    for (const member of members) batch.add(member);
  }
  return [...batch];
}

export function asyncCommands(keyspace) {
  /** By database: the connection to the last target, with its `batch` while one is under way. */
  const links = new Map();

  /** Answers the client that began the batch, and those that wait at the fence. */
  function endBatch(link, reply) {
    for (const client of link.batch?.waiting ?? []) client.reply(reply);
    link.batch = undefined;
  }

  function dropLink(db, reason) {
    const link = links.get(db);
    if (link === undefined) return 0;
    endBatch(link, new Failure(`ERR interrupted: ${reason}`));
    link.connection.close();
    links.delete(db);
    return 1;
  }

  async function linkTo(db, host, port) {
    const known = links.get(db);
    if (known?.host === host && known.port === port && !known.connection.closed) return known;
    dropLink(db, 'build new connection');
    const link = {
      host,
      port,
      connection: new Connection(`${host}:${port}`),
      greeting: [await keyspace.login(), ['CLIENT', 'SETNAME', LINK_NAME], ['SELECT', db]],
      lastUse: Date.now(),
    };
    links.set(db, link);
    return link;
  }

  async function restoreCommand(db, key) {
    const [ttl, dump] = await Promise.all([keyspace.call(db, ['PTTL', key]), keyspace.call(db, ['DUMP', key])]);
    return dump === null
      ? []
      : ['RESTORE', key, ttl < 0 ? 0 : ttl < LEAST_TTL_MS ? LEAST_TTL_MS : ttl, dump, 'REPLACE'];
  }

  /** Gives the reason if it fails. The real server reports every refusal by the target as a closed connection. */
  async function deliver(link, restores) {
    const { connection, greeting, timeoutMs } = link;
    connection.socket.setTimeout(timeoutMs);
    const commands = [...greeting.splice(0), ...restores].filter((command) => command.length > 0);
    try {
      const check = (reply) => {
        link.lastUse = Date.now();
        if (reply instanceof Failure) connection.close();
      };
      await Promise.all(commands.map((command) => connection.call(command, check)));
      return connection.closed ? 'connection closed' : undefined;
    } catch (error) {
      return error.message === 'timeout' ? 'migration timeout' : 'connection closed';
    }
  }

  function moveFromSlot(client, host, port, timeout, ...limits) {
    const [, , slot, size] = limits;
    if (size === undefined) throw new Failure("ERR wrong number of arguments for 'slotsmgrttagslot-async' command");
    if (!(slot >= 0 && slot < SLOT_COUNT)) throw new Failure(`ERR invalid value of slot (${slot})`);
    const choose = (index) => chooseBatch(index, slot, Number(size) || 100);
    // The real server, too, counts what is left before it deletes the batch.
    return startBatch(client, { host, port, timeout }, choose, (moved, index) => [moved, index.slots[slot].size]);
  }

  const moveNamed =
    (withTags) =>
    (client, host, port, timeout, ...limitsAndKeys) => {
      const choose = (index) => chooseNamed(index, limitsAndKeys.slice(2), withTags);
      return startBatch(client, { host, port, timeout }, choose, (moved) => moved);
    };

  async function startBatch(client, { host, port, timeout }, choose, replyFor) {
    const { db } = client;
    const [role] = await keyspace.call(db, ['ROLE']);
    if (role !== 'master') throw new Failure("READONLY You can't write against a read only slave.");
    if (links.get(db)?.batch !== undefined) throw new Failure('ERR the specified DB is being migrated');
    const link = await linkTo(db, host, port);
    const index = await keyspace.index(db);
    const keys = choose(index);
    if (keys.length === 0) return replyFor(0, index);

    const restores = await Promise.all(keys.map((key) => restoreCommand(db, key)));
    const batch = { keys, waiting: [client] };
    Object.assign(link, { batch, lastUse: Date.now(), timeoutMs: Number(timeout) || 30_000 });
    const conclude = async (failure) => {
      if (link.batch !== batch) return;
      if (failure !== undefined) return dropLink(db, failure);
      const reply = replyFor(restores.filter((restore) => restore.length > 0).length, index);
      await keyspace.call(db, ['DEL', ...keys]);
      endBatch(link, reply);
    };
    deliver(link, restores)
      .then((failure) => keyspace.exclusive(() => conclude(failure)))
      .catch(() => dropLink(db, 'connection closed'));
    return undefined;
  }

  /** Looks at `key` alone, whatever other keys the command names. */
  async function runIfHere({ db, backend }, key, ...command) {
    if ((await keyspace.call(db, ['EXISTS', key])) === 0)
      return [0, new Failure("ERR the specified key doesn't exist")];
    const [name, tag] = [command[0].toUpperCase(), tagOf(key)];
    const isMoving = links
      .get(db)
      ?.batch?.keys.some((moving) => moving === key || (tag !== undefined && tagOf(moving) === tag));
    if (isMoving && !READ_COMMANDS.has(name) && !SCANS.has(name))
      return [1, new Failure('ERR the specified key is being migrated')];
    return [2, await backend.call(command)];
  }

  function fence(client) {
    const batch = links.get(client.db)?.batch;
    return batch === undefined ? OK : void batch.waiting.push(client);
  }

  function status({ db }) {
    const link = links.get(db);
    if (link === undefined || (link.connection.closed && link.batch === undefined)) return NULL_ARRAY;
    const { host, port, batch, lastUse, timeoutMs = 0 } = link;
    return Object.entries({
      host,
      port,
      timeout: `${timeoutMs}`,
      since_lastuse: `${Date.now() - lastUse}`,
      sending_msgs: `${batch?.keys.length ?? 0}`,
      blocked_clients: `${batch?.waiting.length ?? 0}`,
      batched_iterator: batch === undefined ? NULL_ARRAY : ['keys', [`${batch.keys.length}`, batch.keys]],
    }).flat();
  }

  return {
    'SLOTSMGRTTAGSLOT-ASYNC': moveFromSlot,
    'SLOTSMGRTTAGONE-ASYNC': moveNamed(true),
    'SLOTSMGRTONE-ASYNC': moveNamed(false),
    'SLOTSMGRT-EXEC-WRAPPER': runIfHere,
    'SLOTSMGRT-ASYNC-FENCE': fence,
    'SLOTSMGRT-ASYNC-CANCEL': ({ db }) => dropLink(db, 'canceled'),
    'SLOTSMGRT-ASYNC-STATUS': status,
  };
}
