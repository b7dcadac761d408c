/**
 * Loaded into the tool with `node --import`. It holds back whatever the tool sends and receives by BENCH_DISTANCE_MS,
 * so that the tool alone is far from the servers, proxies and coordinator, whose addresses stay as they are.
 */
import { Socket } from 'node:net';

const distanceMs = Number(process.env.BENCH_DISTANCE_MS);
const { connect } = Socket.prototype;

/** Timers of one length fire in order, so bytes keep theirs. */
function delay(socket: any, method: string, result: unknown): void {
  const act = socket[method];
  socket[method] = (...args: unknown[]) => {
    setTimeout(() => socket.destroyed || (method === 'write' && !socket.writable) || act.apply(socket, args), distanceMs);
    return result;
  };
}

Socket.prototype.connect = function (this: Socket, ...args: any[]) {
  delay(this, 'write', true);
  delay(this, 'push', true);
  // The handshake takes a round trip.
  const { emit } = this;
  this.emit = (event: string, ...rest: unknown[]) => {
    if (event !== 'connect') return emit.apply(this, [event, ...rest] as any);
    return Boolean(setTimeout(() => this.destroyed || emit.apply(this, [event] as any), 2 * distanceMs));
  };
  return connect.apply(this, args as any);
};
