/** The proxy's table of slots, and the forwarding of one request by it. */
import { setTimeout as sleep } from 'node:timers/promises';
import { READ_COMMANDS, SLOT_COUNT } from '../keys.js';
import { Connection, Failure } from '../resp.js';

const SEMI_ASYNC = 1;
const BACKEND_TIMEOUT_MS = 30_000;
const ROUTE_FIELDS = [
  'locked',
  'backend_addr',
  'backend_addr_group_id',
  'migrate_from',
  'migrate_from_group_id',
  'forward_method',
  'replica_groups',
];

function withoutEmptyFields(route) {
  const fields = ROUTE_FIELDS.filter((name) => route[name] && route[name].length !== 0);
  return { id: route.id ?? 0, ...Object.fromEntries(fields.map((name) => [name, route[name]])) };
}

class Slot {
  /** Whether Sentinel, not a push, set the route. */
  switched = false;
  #inFlight = new Set();
  #lock;

  constructor(id) {
    this.route = { id };
  }

  /** Stops new requests, waits for those in flight, and only then changes the route. */
  async fill(route, switched) {
    this.#lock ??= [];
    if (this.#inFlight.size > 0) await Promise.all(this.#inFlight);
    Object.assign(this, { route, switched });
    if (route.locked) return;
    const stalled = this.#lock;
    this.#lock = undefined;
    for (const resume of stalled) resume();
  }

  /** Waits out a lock. The slot keeps the route that this gives until `leave` is called. */
  async enter() {
    while (this.#lock !== undefined) await new Promise((resume) => this.#lock.push(resume));
    let finish;
    const request = new Promise((resolve) => (finish = resolve));
    this.#inFlight.add(request);
    return { route: this.route, leave: () => finish(this.#inFlight.delete(request)) };
  }
}

export class Router {
  slots = Array.from({ length: SLOT_COUNT }, (_, id) => new Slot(id));
  #backends = new Map();
  #config;

  constructor(config) {
    this.#config = config;
  }

  async fill(route, { switched = false } = {}) {
    const slot = this.slots[route.id ?? 0];
    if (slot === undefined) throw new Error('use of invalid slot id');
    if (![0, SEMI_ASYNC].includes(route.forward_method ?? 0)) throw new Error('use of invalid forwarder method');
    await slot.fill(
      withoutEmptyFields(this.#config.backend_primary_only ? { ...route, replica_groups: [] } : route),
      switched,
    );
  }

  /** All sessions share one connection to each database of a server. */
  async call(address, db, command) {
    const name = `${address}/${db}`;
    if (this.#backends.get(name)?.connection.closed ?? true) {
      const connection = new Connection(address, { timeoutMs: BACKEND_TIMEOUT_MS });
      const password = this.#config.product_auth;
      const greeting = [...(password ? [['AUTH', password]] : []), ...(db ? [['SELECT', db]] : [])];
      const check = (reply) => reply instanceof Failure && connection.close(new Error(`error resp: ${reply.text}`));
      this.#backends.set(name, {
        connection,
        ready: Promise.allSettled(greeting.map((step) => connection.call(step, check))),
      });
    }
    const { connection, ready } = this.#backends.get(name);
    await ready;
    return connection.call(command).catch((error) => {
      throw new Error(`backend conn failure, ${error.message}`);
    });
  }

  /** Resolves once the request is on its way, with `{ reply }`: a promise. The session's next request waits for that. */
  async dispatch(slotId, db, key, command) {
    // As in the real proxy, a request keeps the method that it finds before it waits.
    const { forward_method } = this.slots[slotId].route;
    for (;;) {
      const { route, leave } = await this.slots[slotId].enter();
      let sent;
      try {
        sent = await this.#forward({ ...route, forward_method }, db, key, command);
      } finally {
        if (sent === undefined) leave();
        else sent.reply.then(leave, leave);
      }
      if (sent !== undefined) return sent;
      await sleep(2);
    }
  }

  /** Undefined while the key is in an async batch. */
  async #forward(route, db, key, command) {
    const { backend_addr: target, migrate_from: source, replica_groups: replicas } = route;
    if (target === undefined) throw new Error('slot is not ready, may be offline');
    const toMaster = () => this.call(target, db, command);
    if (source === undefined && replicas !== undefined && READ_COMMANDS.has(command[0].toUpperCase())) {
      const nearest = replicas[0][Math.floor(Math.random() * replicas[0].length)];
      return { reply: this.call(nearest, db, command).catch(toMaster) };
    }
    if (source !== undefined && key && route.forward_method === SEMI_ASYNC) {
      const answer = await this.call(source, db, ['SLOTSMGRT-EXEC-WRAPPER', key, ...command]);
      if (answer instanceof Failure) throw new Error(`bad slotsmgrt-exec-wrapper resp: ${answer.text}`);
      if (answer[0] === 1) return undefined;
      if (answer[0] === 2) return { reply: Promise.resolve(answer[1]) };
    } else if (source !== undefined && key) {
      const [, host, port] = /(.*):(\d+)/.exec(target);
      const answer = await this.call(source, db, ['SLOTSMGRTTAGONE', host, port, 3000, key]);
      if (answer instanceof Failure) throw new Error(`bad slotsmgrt resp: ${answer.text}`);
    }
    return { reply: toMaster() };
  }
}
