/**
 * Loaded into the tool with `node --import`. It holds back whatever the tool sends and receives by BENCH_DISTANCE_MS,
 * so that the tool alone is far from the servers, proxies and coordinator, whose addresses stay as they are.
 */
import { Socket } from 'node:net';

const distanceMs = Number(process.env.BENCH_DISTANCE_MS);
const { connect } = Socket.prototype;

/** Timers of one length fire in order, so bytes keep theirs. */
function delay(socket: Socket, method: 'write' | 'push'): void {
  const act = socket[method];
  socket[method] = (...args: unknown[]): boolean => {
    const isOpen = (): boolean => (method === 'write' ? socket.writable : !socket.destroyed);
    setTimeout(() => isOpen() && Reflect.apply(act, socket, args), distanceMs);
    return true;
  };
}

Socket.prototype.connect = function (this: Socket, ...args: unknown[]): Socket {
  delay(this, 'write');
  delay(this, 'push');
  // The handshake takes a round trip.
  const { emit } = this;
  this.emit = (event: string, ...rest: unknown[]): boolean => {
    if (event !== 'connect') return Reflect.apply(emit, this, [event, ...rest]);
    setTimeout(() => this.destroyed || Reflect.apply(emit, this, [event]), 2 * distanceMs);
    return true;
  };
  return Reflect.apply(connect, this, args);
};
