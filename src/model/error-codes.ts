/**
 * Every code that a `CodisError` can have. Scripts match on them, so none is ever renamed.
 * Commands import only the type. The text is for docs/reference/, which `npm run man` writes.
 */
import type { CUTOVER_FINDINGS } from './finding-codes.js';

export interface ErrorMeaning {
  /** The usual exit codes. Any cause exits 1 once something has changed. */
  readonly exit: readonly (1 | 2 | 3 | 4 | 5 | 130 | 143)[];
  readonly cause: string;
}

/** By the headings of the reference. */
export const ERRORS = {
  'Any command': {
    'actions-disabled': {
      exit: [2, 3],
      cause: 'The dashboard would move nothing, since its slot actions are disabled',
    },
    'auth-failed': { exit: [3], cause: 'A server or proxy refuses the user or the password' },
    'bad-address': { exit: [2], cause: 'An address is malformed' },
    'bad-backup': { exit: [2], cause: 'A backup file is wrong, damaged or cut short' },
    'bad-certificate': { exit: [2], cause: 'A certificate or its key is unreadable or wrong' },
    'bad-cluster-file': { exit: [2], cause: 'A cluster file is wrong' },
    'bad-config': { exit: [2], cause: 'The `dashboard.toml` of `--config` is wrong' },
    'bad-coordinator-auth': { exit: [2], cause: "The coordinator's credentials are malformed" },
    'bad-dump': { exit: [2], cause: 'A dump is wrong' },
    'bad-duration': { exit: [2], cause: 'A duration is malformed or out of range' },
    'bad-file': { exit: [2], cause: 'An input file is unreadable or wrong' },
    'bad-key': { exit: [2], cause: "A key's name is malformed" },
    'bad-name': { exit: [2], cause: "A name is malformed, or cannot be passed through Codis's API" },
    'bad-network': { exit: [2], cause: 'A network is malformed' },
    'bad-number': { exit: [2], cause: 'A number is malformed or out of range' },
    'bad-plan': { exit: [2], cause: 'A saved plan is wrong' },
    'bad-product': { exit: [2, 3], cause: 'The name is malformed, or starts with `_` on etcd' },
    'bad-program': { exit: [2], cause: '`--exec` names no executable file' },
    'bad-size': { exit: [2], cause: 'A size is malformed' },
    'bad-slot': { exit: [2], cause: 'A slot or a range of slots is malformed' },
    'bad-toml': { exit: [2], cause: 'A file is not TOML' },
    'bad-url': { exit: [2], cause: 'A URL is malformed' },
    'bad-weight': { exit: [2], cause: 'A weight is malformed' },
    'cannot-write': { exit: [1], cause: 'The file to write, such as that of `--out`, cannot be written' },
    'change-too-large': { exit: [1], cause: "An update exceeds the coordinator's limit" },
    'concurrent-change': { exit: [1], cause: "Someone changed a copy's slots or masters through the dashboard" },
    'confirmation-needed': { exit: [2], cause: 'There is no terminal, and no `--yes`' },
    'coordinator-auth': { exit: [1], cause: 'The coordinator refuses the credentials, or needs some' },
    'coordinator-lost': { exit: [1], cause: 'The coordinator does not answer, or has no quorum' },
    'coordinator-refused': { exit: [1], cause: 'The coordinator answered with an error, or not as what it should be' },
    'corrupt-node': { exit: [3], cause: 'A node of the metadata cannot be read' },
    'cut-over': { exit: [3], cause: 'The product has been cut over, and this would reopen its old data' },
    'cutover-reopened': {
      exit: [3],
      cause: 'A switch was cut short, and a dashboard has reopened Codis since: run `cutover undo`',
    },
    'dashboard-cannot': { exit: [2, 3], cause: 'It cannot be done through this dashboard' },
    'dashboard-error': { exit: [1], cause: 'The dashboard answered with an error, or not as a dashboard' },
    'dashboard-unreachable': { exit: [1], cause: 'The dashboard does not answer' },
    declined: { exit: [3], cause: 'The answer was no' },
    'file-exists': { exit: [3], cause: 'The file to write would replace one that may be needed' },
    'group-missing': { exit: [3], cause: 'The group is not in the metadata' },
    internal: { exit: [1], cause: 'A bug: run again with `-v`, and report it' },
    interrupted: { exit: [130, 143], cause: 'A signal, `move stop` or `cutover abort`' },
    'listen-failed': { exit: [1], cause: '`serve` cannot have its address' },
    'lock-broken': {
      exit: [1],
      cause: 'A push by the dashboard unlocked slots that this run had locked, so it turned back: run it again',
    },
    'lock-owner-alive': { exit: [3], cause: '`lock remove` found that the owner may be alive' },
    locked: { exit: [4], cause: 'A dashboard or another run holds the lock' },
    'matches-all': { exit: [3], cause: '`key delete` or `key expire` of every key needs `--force`' },
    'metadata-changed': { exit: [1], cause: 'Someone else changed what this run was working on' },
    'metadata-stale': {
      exit: [3],
      cause: 'The proxies or the keys contradict the metadata or a dump, and a push would hide keys',
    },
    'no-coordinator': {
      exit: [2, 3],
      cause: 'None is given; or only a dashboard is, and the command needs the coordinator behind it',
    },
    'no-keys': { exit: [2], cause: 'No key is given' },
    'no-product': { exit: [2], cause: 'No product is given' },
    'not-a-dashboard': { exit: [3], cause: '`--dashboard` names a `serve`, which only adds and removes proxies' },
    'plan-stale': {
      exit: [3],
      cause: 'The cluster has changed since the plan was saved, or another run was changing it then',
    },
    'problems-found': { exit: [5], cause: '`check` found a problem' },
    'product-missing': { exit: [3], cause: 'The product is not in the coordinator' },
    'proxy-error': { exit: [1], cause: 'A proxy answered with an error, or not as a proxy' },
    'proxy-missing': { exit: [3], cause: 'The proxy is not in the metadata' },
    'proxy-needed': { exit: [3], cause: 'The keys of moving slots need a proxy that takes the password' },
    'proxy-unconfirmed': { exit: [1], cause: 'A push was not confirmed, so slots may be locked: run `proxy resync`' },
    'proxy-unreachable': { exit: [1], cause: 'A proxy does not answer' },
    'redis-error': { exit: [1], cause: 'A server answered with an error, or not as what it should be' },
    'sentinel-unreachable': { exit: [1], cause: 'A sentinel does not answer' },
    'server-missing': { exit: [3], cause: 'The server is not in the metadata' },
    'server-unreachable': { exit: [1], cause: 'A server does not answer' },
    'switch-unconfirmed': { exit: [1], cause: "The dashboard did not store a wave's new owner, or may yet do so" },
    'too-large': { exit: [2], cause: 'An input is past its limit' },
    'two-coordinators': { exit: [2], cause: 'More than one coordinator is given' },
    usage: { exit: [2], cause: 'Something is missing from the command line, or conflicts' },
    'wrong-product': { exit: [2, 3], cause: 'A file, a proxy or a dashboard is of another product' },
  },
  'Groups, servers and sentinels': {
    'duplicate-server': { exit: [3], cause: 'One server is listed twice, perhaps under another name' },
    'group-empty': { exit: [3], cause: 'The group has no server' },
    'group-in-use': { exit: [3], cause: 'The group that would be removed is in use' },
    'incompatible-replica': { exit: [3], cause: "The replica cannot hold its master's data" },
    'master-has-replicas': { exit: [3], cause: 'The master that would be removed has replicas' },
    'master-unlisted': { exit: [3], cause: "The cluster file leaves out a group's master" },
    'master-unreachable': { exit: [3], cause: "The group's master does not answer" },
    'no-failover': {
      exit: [3],
      cause: 'Neither a sentinel nor the recorded master says that the server is the new master',
    },
    'no-groups': { exit: [3], cause: 'No group has a server to take the slots' },
    'no-replica': { exit: [3], cause: 'A master has no replica to serve while it restarts' },
    'no-slots': { exit: [3], cause: 'The source owns none of the slots' },
    'not-a-replica': { exit: [3], cause: 'The command needs a replica, and the server is not one' },
    'not-a-sentinel': { exit: [3], cause: "The address is not a sentinel's" },
    'product-in-use': { exit: [3], cause: 'The product that would be removed or overwritten is in use' },
    'product-not-empty': { exit: [3], cause: 'The product that would be removed or overwritten is not empty' },
    'program-failed': { exit: [1], cause: "The restart's program failed or timed out" },
    'promotion-failed': { exit: [1], cause: 'A promotion failed, for a cause that has no code of its own' },
    'proxies-disagree': { exit: [3], cause: '`config rebuild` found two live masters for one group' },
    'replica-diverged': { exit: [3], cause: "The replica has dropped some of its master's writes, or may have" },
    'replica-not-synced': { exit: [3], cause: 'The replica is not in sync with its master' },
    'replica-too-small': {
      exit: [3],
      cause: 'As a master, the replica would evict keys or refuse writes for lack of memory',
    },
    'replica-unwritable': {
      exit: [3],
      cause: 'The replica has `min-slaves-to-write`, so as a master it would refuse writes at first',
    },
    'restart-stalled': { exit: [1], cause: 'The server did not come back from its restart' },
    'result-incomplete': { exit: [1], cause: 'A server did not answer. The document has what the others said' },
    'role-fixed': { exit: [3], cause: 'The server has `REPLICAOF` renamed or forbidden' },
    'role-unsaved': { exit: [1], cause: 'The new master serves, but could not rewrite its config file' },
    'sentinel-in-use': { exit: [3], cause: 'The sentinel is registered already, perhaps under another name' },
    'sentinel-stale': { exit: [1], cause: 'A sentinel does not watch what it was told to' },
    'server-has-data': { exit: [3], cause: 'The server has keys, which would be hidden or erased' },
    'server-in-use': { exit: [3], cause: 'The server is registered already, or in use' },
    'server-loading': { exit: [3], cause: 'The server is loading its data' },
    'setting-missing': { exit: [1, 3], cause: 'A server lacks the setting' },
    'setting-refused': { exit: [1, 3], cause: 'A server refuses the value' },
    'setting-unsafe': { exit: [1, 3], cause: 'The value would do harm' },
    'slots-have-keys': { exit: [3], cause: 'The slots have keys, which would be hidden' },
    'slots-unassigned': { exit: [3], cause: 'The slots have no group' },
    'slots-unverified': {
      exit: [3],
      cause: 'Groups that do not answer may have keys of the slots, which would be hidden',
    },
    'sync-stalled': { exit: [1], cause: "A replica's sync makes no progress" },
    'too-few-slots': { exit: [3], cause: 'Fewer slots can move than were asked for' },
  },
  'A move is refused': {
    'database-missing': { exit: [3], cause: "The target lacks one of the source's databases" },
    'deletion-unsafe': {
      exit: [3],
      cause: 'Keys would be deleted from a server that serves them, or with no proof of another copy',
    },
    'dump-incompatible': { exit: [3], cause: 'For SLOTSMGRT, the target is older than the source' },
    'failover-in-progress': { exit: [3], cause: 'Sentinel is choosing another master' },
    'failover-unrecorded': { exit: [3], cause: 'Sentinel has chosen another master' },
    'function-conflict': { exit: [3], cause: 'A function library cannot be loaded on the target' },
    'journal-stale': {
      exit: [3],
      cause: "The unfinished move in the metadata does not explain the proxies' routes, as after a restore",
    },
    'key-too-large': {
      exit: [3],
      cause:
        "A value is over the target's limit on size (exit 1 if found later, or if the source has no room to send it)",
    },
    'key-unsupported': {
      exit: [3],
      cause: "The target cannot hold a key's type, expiring fields or database (exit 1 if such a key appears later)",
    },
    'last-copy': {
      exit: [3],
      cause: 'One end of an unfinished move has lost keys that the other still has, so those are not deleted',
    },
    'mixed-servers': { exit: [3], cause: 'For SLOTSMGRT, the target has a stock replica' },
    'move-unfinished': { exit: [3], cause: 'A slot is on its way to another group' },
    'not-a-master': { exit: [3], cause: 'A recorded master is a replica' },
    'promotion-unfinished': { exit: [3], cause: 'A group is being promoted' },
    'proxy-stale': { exit: [3], cause: 'A proxy routes the slots elsewhere' },
    'proxy-unregistered': { exit: [3], cause: 'Jodis lists a proxy that is not registered' },
    'stock-needs-no-dashboard': { exit: [3], cause: 'A dashboard has slots queued for a stock server' },
    'target-full': { exit: [3], cause: 'The keys would take the target past 95% of its `maxmemory`' },
    'target-has-keys': { exit: [3], cause: 'The target holds keys of the slots, which would come back to life' },
    'transfer-impossible': { exit: [3], cause: 'A probe key does not get from the source to the target' },
    'unsafe-method': { exit: [3], cause: "The dashboard's semi-async could lose or double writes" },
    'unsupported-server': { exit: [3], cause: 'A server is Pika, or stock Redis before 6' },
    'unsupported-slot-count': { exit: [3], cause: 'A proxy or dashboard does not have 1024 slots' },
  },
  'A move or a copy fails': {
    'copy-differs': { exit: [1], cause: 'The verification found a copy that differs' },
    'cross-slot': {
      exit: [1],
      cause: 'Clients write keys of several slots in one command, and the move would part them',
    },
    'feed-broken': { exit: [1], cause: "A source's writes cannot be followed: its stream broke" },
    'feed-refused': { exit: [1], cause: "A source's writes cannot be followed: it forbids `PSYNC`" },
    'keys-conflict': {
      exit: [1],
      cause: 'A source came back with old keys, and clients may have written both copies. `key strays` resolves them',
    },
    'keys-left': { exit: [1], cause: 'The verification found keys on the source' },
    'keys-lost': {
      exit: [1],
      cause:
        'The target has lost keys that had moved, as by a flush or a failover. Every run reports it, until `--accept-loss`',
    },
    'keys-revived': {
      exit: [1],
      cause: 'A transfer broke while clients deleted some of its keys, which may be back. The message names up to 20',
    },
    'late-write': {
      exit: [1],
      cause: 'The source took a write after its slot had switched, and the target has another value. Both are kept',
    },
    'move-stalled': {
      exit: [1],
      cause: "Clients write faster than the copy or the target's replicas follow, or the keys left never get fewer",
    },
    'move-stuck': { exit: [1], cause: "A dashboard's move makes no progress" },
    'replica-behind': { exit: [1], cause: 'A replica lags past `--timeout`' },
    'replica-lost': { exit: [1], cause: 'A replica has stopped replicating, and may be replacing its master' },
    'server-flushed': { exit: [1], cause: 'A server was flushed during the copy' },
    'strays-found': {
      exit: [1],
      cause:
        'Clients write keys on the source in slots that it does not own. The copy normally restarts by itself to take them along',
    },
    'target-reset': {
      exit: [1],
      cause:
        "A target was flushed or restarted during this run, after it took over slots. The source's copies are kept",
    },
    'transfer-stalled': { exit: [1], cause: 'A transfer makes no progress' },
    'unknown-write': {
      exit: [1],
      cause: "A source's writes cannot be followed: it ran a command whose keys are unknown",
    },
  },
  'Steering and cutover': {
    'copy-running': { exit: [4], cause: 'The same `key import` or `key export` is under way' },
    'cutover-running': { exit: [4], cause: 'Another cutover of the product is under way' },
    'key-conflict': { exit: [1], cause: 'The target has gained or changed a key that the source has too' },
    'move-unsteerable': {
      exit: [3],
      cause: "The slots are moved by a dashboard's own queue, or by a release that takes no orders",
    },
    'no-cutover': { exit: [3], cause: 'There is no cutover to switch' },
    'no-move': { exit: [3], cause: 'There is no move to pause or pace' },
    'other-databases': { exit: [1, 3], cause: 'There are keys in a database that the copy or the undo leaves out' },
    paused: { exit: [3], cause: 'The cutover is paused' },
    'run-gone': { exit: [1], cause: 'The running command ended before it answered' },
    'run-silent': { exit: [1], cause: 'The running command has not obeyed in time, and may yet' },
    'source-emptied': {
      exit: [1],
      cause:
        'A master of Codis was restarted, flushed or replaced, and lost over half its keys. The target may have the only copy',
    },
    'sources-changed': { exit: [1], cause: 'Codis keeps failing over, being flushed or moving slots' },
    'switch-not-stored': {
      exit: [1],
      cause: 'The coordinator was lost at each try to store the switch. Codis serves as before',
    },
    'switch-too-slow': { exit: [1], cause: 'No try at the switch fitted in `--max-hold`. Codis serves as before' },
    'switch-unfinished': {
      exit: [1],
      cause:
        'The switch is stored, but not every proxy knows, or the target could not be checked since: run `cutover switch`',
    },
    'target-changed': { exit: [1], cause: 'The target keeps failing over or being flushed' },
    'target-evicts': { exit: [1], cause: 'The target has evicted keys' },
    'target-lost-data': {
      exit: [3],
      cause:
        'No undo: a key that the target lacks may be lost, and not deleted. `--accept-loss` deletes nothing on Codis',
    },
    'target-replaced': {
      exit: [1],
      cause: 'The target has failed over to another address: run the cutover again with that one',
    },
    'target-replica-behind': { exit: [1], cause: 'No switch: a replica of the target does not catch up' },
    'target-resharded': { exit: [1], cause: 'The target keeps moving slots' },
    'target-shared': {
      exit: [3],
      cause: "No undo: the target also has keys of others. `--match` says which are this product's",
    },
    'target-written': { exit: [1, 3], cause: 'No undo: clients still write to the target, past the proxies' },
  },
} satisfies Record<string, Record<string, ErrorMeaning>>;

/** Only in the HTTP replies and the log of `serve`, so they have no exit code. */
export const SERVE_ERRORS = {
  'address-not-allowed': 'The proxy is not on a host that `--allow` covers',
  'bad-request': 'The request is malformed, or has values that its action does not take',
  'caller-not-allowed': 'The caller is not on a host that `--allow` covers',
  'edit-not-served': "`serve` does not make this change through the dashboard's API",
  'insecure-connection': 'The token would cross the network without HTTPS',
  'not-observed': 'The cluster cannot be observed',
  'preview-expired': 'The preview has expired: preview the action again',
  'repair-refused': 'A safety check refuses the fix',
  'signed-out': 'The page is not signed in',
  'too-many-actions': 'Too many actions are under way',
  'too-many-guesses': 'Too many wrong tokens were tried',
  'too-many-hooks': 'Too many proxies are waiting to join or leave',
  'wrong-token': 'The token is wrong',
} satisfies Record<string, string>;

type KeysOfEach<Tables> = Tables extends unknown ? keyof Tables : never;

/** A finding that is a problem refuses a cutover, as an error with its code. */
export type ErrorCode =
  KeysOfEach<(typeof ERRORS)[keyof typeof ERRORS]> | keyof typeof CUTOVER_FINDINGS | keyof typeof SERVE_ERRORS;
