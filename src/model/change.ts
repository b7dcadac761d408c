/**
 * Every edit is a list of these values. `--dry-run` prints the list, `--json` serialises it and either mode
 * carries it out, so a preview cannot drift from the real thing. Carrying one out twice is harmless.
 */
import type { Dump } from './dump.js';
import { formatSlots } from './slots.js';
import { counted } from './quantities.js';
import { UNASSIGNED } from './topology.js';
import type { Move } from './topology.js';

export type Change = Readonly<
  | { kind: 'create-product'; product: string }
  | { kind: 'remove-product'; product: string; force: boolean }
  | { kind: 'restore-metadata'; product: string; dump: Dump }
  | { kind: 'rebuild-metadata'; product: string; dump: Dump }
  | { kind: 'add-group'; group: number }
  | { kind: 'remove-group'; group: number; force: boolean }
  | { kind: 'resync-group'; group: number }
  | { kind: 'set-drained'; group: number; drained: boolean }
  // With `detached` the master is dead, and the server is only listed, to be promoted.
  | {
      kind: 'add-server';
      group: number;
      server: string;
      datacenter: string;
      wait: boolean;
      force: boolean;
      detached?: true;
    }
  | { kind: 'remove-server'; group: number; server: string; force: boolean }
  | { kind: 'sync-server'; group: number; server: string; wait: boolean; force: boolean }
  | { kind: 'set-replica-reads'; group: number; server: string; enabled: boolean }
  | { kind: 'promote-server'; group: number; server: string; force: boolean }
  | { kind: 'adopt-master'; group: number; server: string }
  | { kind: 'assign-slots'; group: number; slots: readonly number[]; force: boolean }
  | { kind: 'move-slots'; moves: readonly Move[] }
  | { kind: 'abort-moves'; moves: readonly Move[]; force: boolean }
  | { kind: 'add-proxy'; address: string; force?: true }
  | { kind: 'resync-proxy'; address: string; token: string; force?: true }
  | { kind: 'remove-proxy'; address: string; token: string; force: boolean; unreachable?: true }
  | { kind: 'add-sentinel'; address: string }
  | { kind: 'remove-sentinel'; address: string; force: boolean }
  | { kind: 'resync-sentinels' }
>;

export type ChangeOf<Kind extends Change['kind']> = Extract<Change, { kind: Kind }>;

/** One function for each of some kinds of change. */
export type Handlers<Context, Kind extends Change['kind'] = Change['kind'], Result = Promise<void> | void> = {
  readonly [K in Kind]: (context: Context, change: ChangeOf<K>) => Result;
};

export function movesSlots(change: Change): change is ChangeOf<'move-slots' | 'abort-moves'> {
  return change.kind === 'move-slots' || change.kind === 'abort-moves';
}

export function describeMove({ source, target, slots }: Move): string {
  return `${describeSlots(slots)} from group ${source} to group ${target}`;
}

export function describeSlots(slots: readonly number[]): string {
  return slots.length === 1 ? `slot ${slots[0]}` : `${counted(slots.length, 'slot')} (${formatSlots(slots)})`;
}

/** Imperative lines: one, or one for each pair of groups. */
export function describeChange(change: Change): string[] {
  switch (change.kind) {
    case 'create-product':
      return [`create product ${change.product}`];
    case 'remove-product':
      return [`remove product ${change.product} and all its metadata`];
    case 'restore-metadata':
    case 'rebuild-metadata': {
      const { groups, slots, proxies } = change.dump;
      const assigned = counted(slots.filter((slot) => slot.group_id !== UNASSIGNED).length, 'assigned slot');
      const contents = `${counted(groups.length, 'group')}, ${assigned}, ${counted(proxies.length, 'proxy', 'proxies')}`;
      if (change.kind === 'rebuild-metadata') return [`write the rebuilt product ${change.product} (${contents})`];
      return [`restore product ${change.product} from the dump (${contents})`];
    }
    case 'add-group':
      return [`add group ${change.group}`];
    case 'remove-group':
      return [`remove group ${change.group}`];
    case 'resync-group':
      return [`push the routes of group ${change.group}`];
    case 'set-drained':
      return [`mark group ${change.group} as ${change.drained ? 'drained' : 'no longer drained'}`];
    case 'add-server':
      return [`add server ${change.server} to group ${change.group}${change.detached ? ', detached' : ''}`];
    case 'remove-server':
      return [`remove server ${change.server} from group ${change.group}`];
    case 'sync-server':
      return [`make ${change.server} replicate the master of group ${change.group}`];
    case 'set-replica-reads':
      return [`turn replica reads ${change.enabled ? 'on' : 'off'} for ${change.server}`];
    case 'promote-server':
      return [`promote ${change.server} to master of group ${change.group}`];
    case 'adopt-master':
      return [`record ${change.server} as master of group ${change.group}`];
    case 'assign-slots':
      return change.group === UNASSIGNED
        ? [`take ${describeSlots(change.slots)} offline`]
        : [`assign ${describeSlots(change.slots)} to group ${change.group}`];
    case 'move-slots':
      return change.moves.map((move) => `move ${describeMove(move)}`);
    case 'abort-moves':
      return change.moves.map((move) => `abort the move of ${describeMove(move)}`);
    case 'add-proxy':
      return [`add proxy ${change.address} and bring it online`];
    case 'resync-proxy':
      return [`push all routes to proxy ${change.address} and bring it online`];
    case 'remove-proxy':
      return change.unreachable
        ? [`remove proxy ${change.address}, which cannot be reached and may still run`]
        : [`shut down and remove proxy ${change.address}`];
    case 'add-sentinel':
      return [`add sentinel ${change.address}`];
    case 'remove-sentinel':
      return [`remove sentinel ${change.address}`];
    case 'resync-sentinels':
      return ['make the sentinels watch every group, and tell the proxies of them'];
  }
}
