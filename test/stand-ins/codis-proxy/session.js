/** One client of the stand-in proxy. */
import { SLOT_COUNT, slotOf, wordSet } from '../keys.js';
import { mutex } from '../mutex.js';
import { decoder, Failure, OK, send } from '../resp.js';

const FORBIDDEN =
  wordSet(`BLPOP BRPOP CLIENT CONFIG DBSIZE DEBUG DISCARD EXEC FLUSHALL FLUSHDB KEYS MIGRATE MONITOR MOVE
  MSETNX MULTI OBJECT PSUBSCRIBE PUBLISH RANDOMKEY RENAME RESTORE SAVE SCAN SCRIPT SHUTDOWN SLAVEOF SUBSCRIBE TIME WAIT WATCH`);
const KEY_COMES_THIRD = wordSet('EVAL EVALSHA ZINTERSTORE ZUNIONSTORE');

const sum = (replies) => replies.reduce((a, b) => a + b);

/** Commands that are sent key by key: the arguments that a key takes, and how the replies join. */
const SPLIT = {
  MGET: { width: 1, join: (replies) => replies.flat() },
  MSET: { width: 2, join: () => OK },
  DEL: { width: 1, join: sum },
  EXISTS: { width: 1, join: sum },
};

export function serveSession(socket, { config, router, stats, online }) {
  socket.on('error', () => {});
  stats.openSession(socket);
  if (!online) {
    stats.fails++;
    send(socket, new Failure('ERR router is not online'));
    socket.resume().end();
    return;
  }
  const password = config.session_auth ?? '';
  const databases = config.backend_number_databases ?? 16;
  let isAuthorized = password === '';
  let db = 0;

  /** Undefined for a command that goes to a server. */
  function answerHere(name, argument) {
    if (name === 'QUIT') return OK;
    if (name === 'AUTH') {
      if (password === '') return new Failure('ERR Client sent AUTH, but no password is set');
      isAuthorized = argument === password;
      return isAuthorized ? OK : new Failure('ERR invalid password');
    }
    if (!isAuthorized) return new Failure('NOAUTH Authentication required');
    if (name !== 'SELECT') return undefined;
    if (!(argument >= 0 && argument < databases))
      return new Failure(`ERR invalid DB index, only accept DB [0,${databases})`);
    db = Number(argument);
    return OK;
  }

  function dispatch(name, command) {
    const key = command[KEY_COMES_THIRD.has(name) ? 3 : 1];
    return router.dispatch(key === undefined ? Math.floor(Math.random() * SLOT_COUNT) : slotOf(key), db, key, command);
  }

  async function start(name, command) {
    if (FORBIDDEN.has(name)) throw new Error(`command '${name}' is not allowed`);
    const reply = answerHere(name, command[1]);
    if (reply !== undefined) return { reply };
    const { width, join } = SPLIT[name] ?? {};
    if (join === undefined || command.length <= 1 + width) return dispatch(name, command);
    const parts = [];
    for (let at = 1; at < command.length; at += width) {
      parts.push((await dispatch(name, [name, ...command.slice(at, at + width)])).reply);
    }
    return {
      reply: Promise.all(parts).then((replies) => replies.find((part) => part instanceof Failure) ?? join(replies)),
    };
  }

  // A request that stalls holds up those behind it, and replies keep their order.
  const [inOrderOfRequests, inOrderOfReplies] = [mutex(), mutex()];
  socket.on(
    'data',
    decoder((command) => {
      const name = command[0].toUpperCase();
      const began = performance.now();
      const answered = inOrderOfRequests(() => start(name, command)).then(
        ({ reply }) => Promise.resolve(reply).catch((error) => new Failure(`ERR handle response, ${error.message}`)),
        (error) => new Failure(`ERR handle request, ${error.message}`),
      );
      inOrderOfReplies(async () => {
        const reply = await answered;
        stats.count(name, performance.now() - began, reply instanceof Failure);
        send(socket, reply);
        if (name === 'QUIT') socket.end();
      });
    }),
  );
}
