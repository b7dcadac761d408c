/** The counters of `/proxy/stats`. */
export class Stats {
  fails = 0;
  #sessions = { total: 0, alive: 0 };
  #commands = new Map();
  #qps = 0;

  constructor() {
    let before = 0;
    setInterval(() => {
      const total = this.#sum('calls');
      [this.#qps, before] = [Math.max(0, total - before), total];
    }, 1000);
  }

  #sum(field) {
    return [...this.#commands.values()].reduce((total, command) => total + command[field], 0);
  }

  openSession(socket) {
    this.#sessions.total++;
    this.#sessions.alive++;
    socket.on('close', () => this.#sessions.alive--);
  }

  count(opstr, elapsedMs, isError) {
    const entry = this.#commands.get(opstr) ?? {
      opstr,
      calls: 0,
      usecs: 0,
      usecs_percall: 0,
      fails: 0,
      redis_errtype: 0,
    };
    entry.calls++;
    entry.usecs += Math.round(elapsedMs * 1000);
    entry.usecs_percall = Math.floor(entry.usecs / entry.calls);
    entry.redis_errtype += Number(isError);
    this.#commands.set(opstr, entry);
  }

  reset() {
    this.#commands.clear();
    this.fails = 0;
    this.#sessions.total = this.#sessions.alive;
  }

  report(withCommands) {
    const cmd = [...this.#commands.keys()].sort().map((name) => this.#commands.get(name));
    const ops = {
      total: this.#sum('calls'),
      fails: this.fails,
      redis: { errors: this.#sum('redis_errtype') },
      qps: this.#qps,
    };
    return {
      ops: withCommands && cmd.length > 0 ? { ...ops, cmd } : ops,
      sessions: this.#sessions,
      rusage: { now: new Date().toISOString(), cpu: 0, mem: process.memoryUsage.rss() },
    };
  }
}
