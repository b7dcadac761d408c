/** One client of the stand-in server, with its own connection to the Redis behind. */
import { wordSet } from '../keys.js';
import { mutex } from '../mutex.js';
import { Connection, decoder, Failure, send, Status } from '../resp.js';
import { LINK_NAME } from './async-transfer.js';
import { OWN_USER } from './keyspace.js';

/** After one of these, a connection no longer gets one reply to a request. */
const STREAMING = wordSet('SUBSCRIBE PSUBSCRIBE MONITOR SYNC PSYNC');
const NEWER_THAN_3_2 = wordSet(
  'ACL COPY FAILOVER FUNCTION HELLO MEMORY REPLICAOF SWAPDB UNLINK XADD XINFO XLEN XRANGE',
);
const CLIENT_SUBCOMMANDS = wordSet('LIST KILL GETNAME SETNAME PAUSE REPLY');

/** How Redis 3.2 refuses what later versions added. */
function refusal(name, command) {
  const option = command[1]?.toUpperCase();
  if (NEWER_THAN_3_2.has(name)) return `ERR unknown command '${command[0]}'`;
  if (name === 'CLIENT' && !CLIENT_SUBCOMMANDS.has(option))
    return 'ERR Syntax error, try CLIENT (LIST | KILL | GETNAME)';
  if (name === 'AUTH' && command.length !== 2) return "ERR wrong number of arguments for 'auth' command";
  if (name === 'INFO' && command.length > 2) return 'ERR syntax error';
  if (name === 'MIGRATE' && /^(?:(?:COPY|REPLACE) )*AUTH/i.test(command.slice(6, 9).join(' ')))
    return 'ERR syntax error';
  return undefined;
}

function asVersion32(name, reply) {
  if (name === 'AUTH' && reply instanceof Failure) {
    const isWrong = reply.text.startsWith('WRONGPASS');
    return new Failure(isWrong ? 'ERR invalid password' : 'ERR Client sent AUTH, but no password is set');
  }
  if (typeof reply !== 'string') return reply;
  if (name === 'CLIENT') {
    return reply
      .replace(new RegExp(`^.* user=${OWN_USER} .*\n`, 'm'), '')
      .replace(new RegExp(` name=${LINK_NAME} (.*) cmd=\\S+`, 'g'), ' name= $1 cmd=slotsrestore-async')
      .replaceAll(' cmd=restore ', ' cmd=slotsrestore ');
  }
  if (name !== 'INFO') return reply;
  return reply
    .replace(/^redis_version:.*/m, 'redis_version:3.2.11')
    .replace(/^process_id:.*/m, `process_id:${process.pid}`);
}

export function serveClient(socket, { backendAddress, keyspace, commands }) {
  const backend = new Connection(backendAddress);
  const client = { db: 0, backend, reply: (value) => send(socket, value) };
  const inOrder = mutex();
  let lastReply = Promise.resolve();
  let isAuthorized = false;

  function pass(name, command) {
    lastReply = backend
      .call(command, (reply) => {
        if (name === 'SELECT' && reply instanceof Status) client.db = Number(command[1]);
        if (name === 'SLAVEOF' || name === 'DEBUG') keyspace.forget();
        client.reply(asVersion32(name, reply));
      })
      .catch(() => {});
    return lastReply;
  }

  async function runSlotCommand(run, command) {
    if (!isAuthorized) {
      const pong = await backend.call(['PING']);
      if (pong instanceof Failure) throw pong;
      isAuthorized = true;
    }
    // A client that was killed meanwhile runs nothing more.
    const reply = await keyspace.exclusive(() => (backend.closed ? undefined : run(client, ...command.slice(1))));
    if (reply !== undefined) client.reply(reply);
  }

  async function handle(command) {
    const name = command[0].toUpperCase();
    const refused = refusal(name, command);
    if (refused === undefined && !commands.has(name) && !STREAMING.has(name)) {
      // Once CLIENT KILL has answered, no command of its victim is still running.
      if (name === 'CLIENT') await keyspace.exclusive(() => pass(name, command));
      else void pass(name, command);
      return;
    }
    await lastReply;
    if (refused !== undefined) throw new Failure(refused);
    if (commands.has(name)) return runSlotCommand(commands.get(name), command);
    backend.socket.removeAllListeners('data').pipe(socket);
    send(backend.socket, command);
    handleNext = (next) => send(backend.socket, next);
  }

  let handleNext = handle;
  const fail = (error) => client.reply(error instanceof Failure ? error : new Failure(`ERR ${error.message}`));
  socket.on(
    'data',
    decoder((command) => inOrder(() => handleNext(command)).catch(fail)),
  );
  socket.on('error', () => {});
  // What a client sent before it left still runs.
  for (const event of ['end', 'close']) socket.on(event, () => inOrder(() => lastReply.then(() => backend.close())));
  backend.socket.on('close', () => socket.destroySoon());
}
