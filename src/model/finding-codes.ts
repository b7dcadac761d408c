/** What the checks can find. Scripts match on the codes, so none is ever renamed. `npm run man` writes the reference. */

export interface FindingMeaning {
  /** The usual one. `means` names the exceptions. */
  readonly severity: 'problem' | 'warning';
  readonly means: string;
}

export interface CheckFindingMeaning extends FindingMeaning {
  readonly mend: string;
  /** Whether `check --fix` mends it. Without this, it does not. */
  readonly fix?: string;
}

/** Of `status` and `check`. */
export const FINDINGS = {
  'coordinator-no-quorum': {
    severity: 'problem',
    means: 'members of the coordinator answer, and none serves',
    mend: 'starting a majority of them',
  },
  'coordinator-member-down': {
    severity: 'warning',
    means: 'one member does not answer, or is outside the quorum',
    mend: 'restarting it',
  },
  'corrupt-node': {
    severity: 'problem',
    means: 'a node is not JSON, or not what Codis stores',
    mend: '`config rebuild`, `config restore`',
    fix: 'no, and it stops every other fix',
  },
  'lock-stale': {
    severity: 'problem',
    means: 'a dead dashboard or an unknown owner holds the lock; a warning for a dead or frozen run of this tool',
    mend: '`lock remove`',
    fix: 'no; a problem stops every other fix',
  },
  'slots-unassigned': { severity: 'problem', means: 'slots have no group', mend: '`slot-init`' },
  'slots-orphaned': {
    severity: 'problem',
    means: 'slots belong to a group that is missing or has no server',
    mend: '`group add`, `server add`',
  },
  'move-unfinished': {
    severity: 'problem',
    means: 'a move was interrupted; a warning after `move stop`',
    mend: '`slot-migrate --resume`, `move resume`',
    fix: 'at the pace it had; never after `move stop` or Ctrl-C',
  },
  'copies-left': {
    severity: 'problem',
    means: "a killed move left copies on a codis-server, which a dashboard's move would bring to life",
    mend: '`slot-migrate --resume`, or `--abort`',
    fix: 'with the move',
  },
  'promotion-unfinished': {
    severity: 'problem',
    means: 'a promotion was interrupted',
    mend: '`server promote`',
    fix: 'if that server answers',
  },
  'group-out-of-sync': {
    severity: 'warning',
    means: 'a group changed after its routes were pushed',
    mend: '`group resync`',
    fix: 'yes',
  },
  'failover-unrecorded': {
    severity: 'problem',
    means: 'Sentinel has chosen another master',
    mend: '`check --fix`',
    fix: 'unless another server of the group has data of its own',
  },
  'auth-failed': { severity: 'problem', means: 'a server or proxy refuses the password', mend: '`--auth`' },
  'server-unreachable': {
    severity: 'problem',
    means: 'a server does not answer',
    mend: 'a master: promote first; a replica: a restart, `server remove`',
  },
  'server-loading': { severity: 'problem', means: 'a master is loading its data', mend: 'waiting' },
  'server-duplicate': { severity: 'problem', means: 'one process is listed twice', mend: '`server remove`' },
  'memory-high': {
    severity: 'warning',
    means: 'a master uses 90% of its `maxmemory`',
    mend: '`rebalance --by memory`',
  },
  'not-a-master': { severity: 'problem', means: "a group's master is a replica", mend: '`server promote`' },
  'replica-detached': {
    severity: 'problem',
    means: 'a replica follows nobody',
    mend: '`server sync` if empty; else `server remove`, which keeps its keys',
    fix: 'if it has no keys',
  },
  'replica-misdirected': {
    severity: 'problem',
    means: 'a replica follows another server',
    mend: '`server sync` if empty; else `server remove`, which keeps its keys',
    fix: 'if it has no keys',
  },
  'replica-link-down': {
    severity: 'problem',
    means: 'a replica has no link to its master',
    mend: '`server sync`; if the master has restarted, `server promote --force` or `server remove`',
  },
  'replica-syncing': { severity: 'warning', means: "a replica is loading its master's data", mend: 'waiting' },
  'replica-full': {
    severity: 'warning',
    means: 'a codis-server replica has reached its own `maxmemory`, and may have dropped writes',
    mend: '`server config set maxmemory`, then `server sync`',
  },
  'replica-diverged': {
    severity: 'problem',
    means: 'a stock replica of a codis-server dropped commands, as when slots move in',
    mend: '`server sync`',
  },
  'replica-incompatible': {
    severity: 'warning',
    means:
      'a replica has fewer `databases` than its master, or is too old for its data; a problem if too old and following it',
    mend: 'a restart with more; `server remove`, once no way back is needed',
    fix: 'never',
  },
  'replica-reads-stale': {
    severity: 'problem',
    means: 'a replica that cannot follow its master takes reads',
    mend: '`server replica-reads ADDR off`',
  },
  'no-proxy': { severity: 'warning', means: 'no proxy is registered', mend: '`proxy add`' },
  'single-proxy': { severity: 'warning', means: 'only one proxy is registered', mend: '`proxy add`' },
  'proxy-unreachable': {
    severity: 'problem',
    means: 'a proxy does not answer',
    mend: '`proxy add`, `proxy remove --force`',
  },
  'proxy-offline': { severity: 'problem', means: 'a proxy was restarted', mend: '`proxy add`', fix: 'yes' },
  'proxy-locked': { severity: 'problem', means: 'a proxy holds slots locked', mend: '`proxy resync`', fix: 'yes' },
  'proxy-stale': {
    severity: 'problem',
    means: "a proxy's table differs from the metadata",
    mend: '`proxy resync`',
    fix: 'yes',
  },
  'proxy-diverged': {
    severity: 'problem',
    means: 'a proxy writes slots to another server, which holds keys of them or cannot be counted',
    mend: '`proxy resync`, then `key strays --return`; or `config rebuild`',
    fix: 'never, nor any fix that pushes those slots',
  },
  'unsupported-slot-count': {
    severity: 'problem',
    means: 'a proxy does not have 1024 slots',
    mend: 'the tools of its own build',
  },
  'proxy-unregistered': {
    severity: 'problem',
    means: 'Jodis advertises a proxy that is not registered',
    mend: '`proxy add`, or stopping it',
  },
  'jodis-mismatch': {
    severity: 'warning',
    means: 'Jodis lacks a proxy that serves, or lists one that does not',
    mend: 'restarting the proxy',
  },
  'sentinel-unreachable': {
    severity: 'problem',
    means: 'a sentinel does not answer',
    mend: 'a restart, `sentinel remove --force`',
  },
  'sentinels-out-of-sync': {
    severity: 'problem',
    means: 'a sentinel misses a master or watches a removed one, or a proxy follows other sentinels',
    mend: '`sentinel resync`',
    fix: 'if every sentinel and master is sound',
  },
  'loopback-address': {
    severity: 'warning',
    means: 'a proxy or dashboard registered a loopback address, and servers are remote',
    mend: 'restarting it with `--host-admin`',
  },
  'stray-keys': {
    severity: 'problem',
    means: 'a master holds keys of slots that its group does not own',
    mend: '`key strays`',
    fix: 'never',
  },
  'keys-uncounted': {
    severity: 'problem',
    means: "`--deep` could not count a master's keys; a warning on Pika",
    mend: 'a longer `--timeout`',
  },
  'cut-over': {
    severity: 'warning',
    means: 'the product has been cut over',
    mend: 'pointing the clients at the target',
  },
  'cutover-unfinished': {
    severity: 'problem',
    means: '`cutover switch` or `cutover undo` was cut short',
    mend: 'running it again',
  },
} satisfies Record<string, CheckFindingMeaning>;

/** Warnings of what will hurt later, which only `check` gives. */
export const PRECAUTIONS = {
  'no-replica': { severity: 'warning', means: 'a group that owns slots has one server', mend: '`server add`' },
  'no-persistence': {
    severity: 'warning',
    means: 'a master with replicas has no AOF and no `save` points, so its restart would wipe them',
    mend: '`appendonly yes`',
  },
  'keys-evicted': {
    severity: 'warning',
    means: 'a server has evicted keys since its start, or its last `CONFIG RESETSTAT`',
    mend: 'more `maxmemory`, `rebalance --by memory`',
  },
  'save-failed': {
    severity: 'warning',
    means: "a server's last snapshot or AOF write failed",
    mend: 'its log and its disk',
  },
  'trash-keys': {
    severity: 'warning',
    means: 'with `--deep`: a killed `key delete` has left big keys that take memory, and that no client can see',
    mend: '`check --deep --fix`',
  },
  'settings-changed': {
    severity: 'warning',
    means: "a move or cutover was killed, and left a server's settings changed",
    mend: '`check --fix`, or any edit',
  },
  'settings-differ': {
    severity: 'warning',
    means:
      "a replica's limits, eviction, persistence or `masterauth` fall short of its master's; or masters differ in eviction, AOF, databases or value size",
    mend: '`server config set`',
  },
} satisfies Record<string, CheckFindingMeaning>;

export type FindingCode = keyof typeof FINDINGS | keyof typeof PRECAUTIONS;

export const FINDING_CODES = Object.keys({ ...FINDINGS, ...PRECAUTIONS }) as readonly FindingCode[];

/** Of `cutover check`. */
export const CUTOVER_FINDINGS = {
  'other-databases': {
    severity: 'problem',
    means: 'The target lacks a database that has keys. `--database N` copies only that one, and makes this a warning',
  },
  'key-conflict': {
    severity: 'problem',
    means: 'The target has keys of the same names as Codis. Rename or delete them there',
  },
  strays: { severity: 'problem', means: 'Groups hold keys of slots that they do not own. A warning with `--strays`' },
  'strays-clash': { severity: 'problem', means: 'With `--strays copy`, two groups hold a key of the same name' },
  'command-missing': { severity: 'problem', means: 'A server lacks or forbids a command that the copy needs' },
  'feed-refused': { severity: 'problem', means: 'A server lacks or forbids a command that following its writes needs' },
  'target-replaced': { severity: 'problem', means: 'The URL names a single server whose replica has been promoted' },
  'key-unsupported': {
    severity: 'problem',
    means: "The target cannot hold some keys' type, expiring fields or database",
  },
  'key-too-large': { severity: 'problem', means: "Some values are over the target's limit on size" },
  'target-full': {
    severity: 'problem',
    means:
      'By estimate, a master lacks the memory. For a cache, add `--allow-eviction`. A warning if it does not tell its memory',
  },
  'function-conflict': {
    severity: 'problem',
    means: 'A library or function has other code on the target or on another group, or the target refuses `FUNCTION`',
  },
  'source-emptied': {
    severity: 'problem',
    means:
      'Since the last run, a group has lost over half of the keys that were copied. A warning with `--allow-emptied`',
  },
  'slots-uncovered': { severity: 'problem', means: 'No master of the target serves some hash slots' },
  'target-is-codis': { severity: 'problem', means: 'The URL names a server of this product' },
  'target-is-proxy': { severity: 'problem', means: 'The URL names a proxy, and not a server' },
  'target-is-sentinel': { severity: 'problem', means: 'The URL names a Sentinel, and not a server' },
  'target-is-replica': { severity: 'problem', means: 'The URL names a single server that is a replica' },
  'target-too-old': { severity: 'problem', means: 'The target is older than Redis 5' },
  'unsupported-server': { severity: 'problem', means: 'A group runs Pika' },
  'move-unfinished': { severity: 'problem', means: 'Slots are on their way between groups' },
  'proxy-stale': {
    severity: 'problem',
    means: 'A proxy routes otherwise than the metadata says. It stops only the switch',
  },
  'proxy-unregistered': {
    severity: 'problem',
    means: 'A proxy advertises itself to Jodis but is not registered. It stops only the switch',
  },
  'forward-unusable': {
    severity: 'problem',
    means: 'What a proxy writes to the `--forward` address would not reach the target',
  },
  'dashboard-running': { severity: 'warning', means: 'The copy works beside a dashboard. The switch is refused' },
  'cross-slot-commands': {
    severity: 'warning',
    means: 'Clients use `MGET`, `MSET`, `DEL` or the like. A cluster refuses one whose keys span slots',
  },
  'select-used': { severity: 'warning', means: 'Clients use `SELECT`' },
  'empty-tags': { severity: 'warning', means: 'Keys with `{}` share a slot on Codis, and are scattered on a cluster' },
  'scripts-used': {
    severity: 'warning',
    means: '`EVALSHA` fails on the target for a script that the run has not seen',
  },
  'target-not-empty': {
    severity: 'warning',
    means: 'The target has keys of its own, which are left alone. A problem with `--allow-eviction`',
  },
  'target-evicts': { severity: 'warning', means: 'The target evicts when it is full, so the run stops before that' },
  'target-resharding': {
    severity: 'warning',
    means: 'The target is moving slots. The copy follows, and the switch waits while keys move',
  },
  'slots-unassigned': {
    severity: 'warning',
    means: 'No group owns some slots, so their keys are not copied. A problem if that is all of them',
  },
} satisfies Record<string, FindingMeaning>;
