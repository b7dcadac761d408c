/** For each edit that a dashboard's API has, the command to use instead. */

/** By the path between `/api/topom/` and the xauth. `$1` stands for the first segment after the xauth. */
const COMMANDS: Readonly<Record<string, string>> = {
  'proxy/create': 'proxy add $1',
  'proxy/online': 'proxy add $1',
  'proxy/reinit': 'proxy resync $1',
  'proxy/remove': 'proxy remove $1',
  'group/create': 'group add $1',
  'group/remove': 'group remove $1',
  'group/resync': 'group resync $1',
  'group/resync-all': 'proxy resync',
  'group/add': 'server add $2 --group $1',
  'group/del': 'server remove $2',
  'group/promote': 'server promote $2',
  'group/replica-groups': 'server replica-reads --help',
  'group/replica-groups-all': 'server replica-reads --help',
  'group/action/create': 'server sync $1',
  'group/action/remove': 'server --help',
  'slots/action/create': 'slot-migrate --slots $1 --target $2',
  'slots/action/create-some': 'slot-migrate --source $1 --target $2 --count $3',
  'slots/action/create-range': 'slot-migrate --from $1 --to $2 --target $3',
  'slots/action/remove': 'slot-migrate --abort',
  'slots/action/interval': 'move pace --pause DURATION',
  'slots/action/disabled': 'move --help',
  'slots/assign': 'slot-init --help',
  'slots/rebalance': 'rebalance',
  'sentinels/add': 'sentinel add $1',
  'sentinels/del': 'sentinel remove $1',
  'sentinels/resync-all': 'sentinel resync',
};

/** The command may be pasted into a shell, so a segment is repeated only if it is plainly a number, token or address. */
const PLAIN_SEGMENT = /^\w[\w.:-]{0,200}$/;

export function commandInsteadOf(path: string): string {
  const [, verb = '', rest = ''] = /^\/api\/topom\/(.+?)\/[0-9a-f]{32}(\/.*)?$/.exec(path) ?? [];
  const segments = rest.split('/');
  const template = (Object.hasOwn(COMMANDS, verb) && COMMANDS[verb]) || '--help';
  const line = template.replace(/\$(\d)/g, (_, position: string) => {
    const segment = segments[Number(position)] ?? '';
    return PLAIN_SEGMENT.test(segment) ? segment : 'VALUE';
  });
  return `codis-admin ${line}`;
}
