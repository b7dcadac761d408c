/** The one place that decides which mover a move gets. */
import { refused } from '../model/errors.js';
import type { Move, Topology } from '../model/topology.js';
import type { Server } from '../remote/remotes.js';
import { codisMover } from './codis/mover.js';
import type { Mover } from './mover.js';
import { stockMover } from './stock/mover.js';

export function moverBetween(source: Server, target: Server): Mover {
  const flavours = `${source.flavour} to ${target.flavour}` as const;
  switch (flavours) {
    case 'codis to codis':
      return codisMover;
    case 'stock to stock':
    case 'codis to stock':
      return stockMover;
    case 'stock to codis':
      throw mixedServers(target, source);
    case 'pika to codis':
    case 'pika to stock':
    case 'pika to pika':
      throw pikaUnsupported(source);
    case 'codis to pika':
    case 'stock to pika':
      throw pikaUnsupported(target);
  }
}

/** For a move that has started. It asks no server, since an abort must work while one is down. */
export function moverInJournal({ journal }: Topology, { slots }: Move): Mover {
  return journal.copies.some((copy) => copy.slots.some((slot) => slots.includes(slot))) ? stockMover : codisMover;
}

export function pikaUnsupported(server: Server): Error {
  const message = `${server.address} is a Pika server, which can report a slot with keys as empty`;
  return refused('unsupported-server', message, { hint: "move its slots with Pika's own dashboard" });
}

function mixedServers(codis: Server, stock: Server): Error {
  const message = `${codis.address} is a codis-server, which cannot load the data of ${stock.address}, a stock server`;
  return refused('mixed-servers', message, {
    hint: "upgrade the codis-server's group first: codis-admin server add a stock replica, then server promote it",
  });
}
