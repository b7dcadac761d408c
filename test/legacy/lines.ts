/** The life of a cluster in the original's syntax: every `--proxy` and `--dashboard` usage line, and some mistakes. */
export interface Step {
  /** `{name}` stands for a part of the cluster. */
  readonly line: string;
  /** It prints counters or clocks, so two clusters differ. */
  readonly varies?: boolean;
  /** It prints the dashboard's last look at servers and proxies, so the dashboard must first look again. */
  readonly fresh?: boolean;
  /** This tool needs CODIS_AUTH for it. */
  readonly needsPassword?: boolean;
  /** A line that the original leaves to the operator, and whose work this tool does at once. */
  readonly includes?: string;
}

const dashboard = (rest: string, traits = {}): Step => ({ line: `--dashboard={dashboard} ${rest}`.trim(), ...traits });
const proxy = (rest: string, traits = {}): Step => ({ line: `--proxy={proxy3} ${rest}`.trim(), ...traits });
const varies = { varies: true };
const fresh = { fresh: true };

export const ROUTES_FILE = 'test/recordings/legacy-cli/routes.json';

export const STEPS: readonly Step[] = [
  ...['--list-group', '--list-proxy', '--group-status', '--proxy-status', '--rebalance'].map((rest) => dashboard(rest)),
  dashboard('--create-group --gid=1'),
  dashboard('--create-group --gid=1'),
  { line: '--create-group -g 2 --dashboard {dashboard}' },
  dashboard('--create-g -g10'),
  dashboard('--create-group --gid 3'),
  dashboard('--create-group --gid=0'),
  dashboard('--create-group --gid=one'),
  dashboard('--create-group'),
  dashboard('--create-group --gid=4 --confirm'),
  dashboard('--remove-group --gid=3'),
  dashboard('--group-add --gid=1 --addr={server1}'),
  dashboard('--group-add -g 2 -x {server2} --datacenter=east'),
  dashboard('--group-add --gid=1 --addr={server3}'),
  dashboard('--group-add --gid=10 --addr={server4}'),
  dashboard('--group-status', fresh),
  dashboard('--sync-action --create --addr={server3}'),
  dashboard('--sync-action --remove --addr={server3}'),
  dashboard('--slots-assign --beg=1023 --end=1025 --gid=99'),
  dashboard('--slots-assign --beg=1023 --end=1025 --gid=1 --confirm'),
  dashboard('--slots-assign --beg=0 --end=1 --offline'),
  dashboard('--slots-assign --beg=5 --end=1 --offline'),
  dashboard('--slots-assign --beg=0 --end=1 --gid=1 --offline'),
  dashboard('--slots-assign --beg=0 --end=9 --gid=1 --confirm'),
  dashboard('--slots-assign --beg=8 --end=9 --offline --confirm'),
  dashboard('--create-proxy --addr={proxy1}'),
  dashboard('--create-proxy --addr={proxy1}'),
  dashboard('--online-proxy -x {proxy2}'),
  dashboard('--proxy-status', fresh),
  dashboard('--list-proxy'),
  dashboard('--reinit-proxy --addr={proxy1}'),
  dashboard('--reinit-proxy -t {token2}'),
  dashboard('--reinit-proxy --pid=2'),
  dashboard('--reinit-proxy --pid=7'),
  dashboard('--reinit-proxy --pid=7 --force'),
  dashboard('--reinit-proxy --all'),
  dashboard('--replica-groups --gid=1 --addr={server3} --enable'),
  dashboard('--resync-group --gid=1'),
  dashboard('--slots-status'),
  dashboard('--replica-groups --gid=1 --addr={server3} --disable'),
  dashboard('--resync-group --all'),
  dashboard('--resync-group'),
  dashboard('--slot-action --create --sid=0 --gid=2'),
  dashboard('--slot-action --interval=100'),
  dashboard('--slot-action --disabled=1'),
  dashboard('--slot-action --create-some --gid-from=1 --gid-to=2 --num-slots=2'),
  dashboard('--slot-action --create-range --beg=4 --end=6 --gid=10'),
  dashboard('--slot-action --remove --sid=5'),
  dashboard('--slot-action --remove --sid=5'),
  dashboard('--slot-action --disabled 0'),
  dashboard('--sentinel-add --addr={sentinel}'),
  dashboard('--sentinel-resync'),
  ...['', 'stats', 'group', 'proxy'].map((part) => dashboard(part, varies)),
  ...['config', 'model', 'slots', '--list-group', '--reload', '--log-level=warning'].map((rest) => dashboard(rest)),
  dashboard('--log-level=loud'),
  dashboard('--sentinel-del --addr={sentinel}'),
  dashboard('--sentinel-del --addr={sentinel} --force'),
  dashboard('--group-status', fresh),
  dashboard('--promote-server --gid=1 --addr={server3}', {
    ...varies,
    needsPassword: true,
    includes: '--dashboard={dashboard} --sentinel-resync',
  }),
  dashboard('--group-del --gid=1 --addr={server1}'),
  dashboard('--slot-action --disabled=1'),
  dashboard('--rebalance'),
  dashboard('--rebalance --confirm'),
  dashboard('--rebalance'),
  dashboard('--remove-proxy --addr={proxy3}'),
  dashboard('--remove-proxy --pid=1 --force'),
  dashboard('--remove-proxy --token={token2} --force'),
  ...['', 'stats'].map((part) => proxy(part, varies)),
  ...['config', 'model', 'group', '--start', '--auth=wrong --start'].map((rest) => proxy(rest)),
  proxy(`--auth={auth} --fillslots=${ROUTES_FILE}`),
  proxy('slots'),
  proxy(`-a {auth} --fillslots ${ROUTES_FILE} --locked`),
  proxy('-a {auth} slots'),
  proxy('-a {auth} --fillslots=package.json'),
  ...['--start', '--log-level=error', '--reset-stats', '--forcegc'].map((rest) => proxy(`-a {auth} ${rest}`)),
];
