import { describeSlots } from '../../model/change.js';
import { refused } from '../../model/errors.js';
import { isSplit } from '../../model/routes.js';
import { shellWord } from '../../model/shell.js';
import { requireGroup, slotOf } from '../../model/topology.js';
import type { Move, Topology } from '../../model/topology.js';
import { isReplyError } from '../../remote/redis.js';
import type { Server } from '../../remote/remotes.js';
import type { Context } from '../context.js';
import { refusePika } from './masters.js';

/** The first version with client tracking. */
export const OLDEST_STOCK_MAJOR = 6;

export interface Pair {
  readonly move: Move;
  readonly source: Server;
  readonly target: Server;
}

/** Refuses two servers between which no mover can work. */
export async function checkPair(
  context: Context,
  topology: Topology,
  pair: Pair,
  viaDashboard: boolean,
): Promise<void> {
  const { source, target } = pair;
  refusePika(source);
  refusePika(target);
  if (source.runId === target.runId) {
    throw refused('duplicate-server', `${source.address} and ${target.address} are the same server`, {
      hint: 'codis-admin server list',
    });
  }
  if (source.flavour !== target.flavour) {
    const [codis, stock] = source.flavour === 'codis' ? [source, target] : [target, source];
    throw refused('mixed-servers', `${codis.address} is a codis-server and ${stock.address} is a stock server`, {
      hint: "upgrade the codis-server's group first: codis-admin server add a stock replica, then server promote it",
    });
  }
  if (source.flavour === 'stock') refuseUnfitStock(topology, pair, viaDashboard);
  else await refuseStockReplicas(context, topology, pair);
  await refuseMissingDatabase(context, pair);
}

function refuseUnfitStock(topology: Topology, { move, source, target }: Pair, viaDashboard: boolean): void {
  if (viaDashboard) {
    throw refused('stock-needs-no-dashboard', `a dashboard cannot move slots of ${source.address}, a stock server`, {
      hint: 'stop the dashboard, then run the command again with the coordinator',
    });
  }
  const old = [source, target].find(({ version }) => Number.parseInt(version) < OLDEST_STOCK_MAJOR);
  if (old !== undefined) {
    throw refused(
      'unsupported-server',
      `${old.address} runs Redis ${old.version}; moves need ${OLDEST_STOCK_MAJOR} or newer`,
    );
  }
  const split = move.slots.filter((slot) => isSplit(slotOf(topology, slot)));
  if (split.length === 0) return;
  const message = `a dashboard began to move ${describeSlots(split)} with slot commands, which ${source.address} lacks`;
  throw refused('unsupported-server', message, {
    hint: 'codis-admin check --deep shows where the keys are; give the slots to that group with slot-init --force',
  });
}

/** A codis-server passes the keys that it receives on as slot commands, which a stock replica skips in silence. */
async function refuseStockReplicas({ remotes }: Context, topology: Topology, { move }: Pair): Promise<void> {
  const members = requireGroup(topology, move.target).servers.slice(1);
  const replicas = await Promise.all(members.map(({ server }) => remotes.inspect(server).catch(() => undefined)));
  const stock = replicas.find((replica) => replica?.flavour === 'stock' && !replica.isMaster);
  if (stock === undefined) return;
  const message = `${stock.address}, a stock replica in group ${move.target}, would miss the keys that its master receives`;
  throw refused('mixed-servers', message, {
    hint: `finish the upgrade first, or: codis-admin server remove ${shellWord(stock.address)}`,
  });
}

async function refuseMissingDatabase({ remotes }: Context, { source, target }: Pair): Promise<void> {
  const highest = Math.max(0, ...source.keyspace.keys());
  if (highest === 0) return;
  await remotes.withConnection(target.address, (server) =>
    server.select(highest).catch((error: unknown) => {
      if (!isReplyError(error)) throw error;
      throw refused(
        'database-missing',
        `${source.address} has keys in database ${highest}, which ${target.address} lacks`,
        {
          hint: "raise the target's `databases` setting, and restart it",
        },
      );
    }),
  );
}
