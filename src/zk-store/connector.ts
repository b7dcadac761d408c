/** Checks a coordinator's settings at once, and loads and connects its client only when asked. */
import { parseAddressList } from '../model/address.js';
import type { Address } from '../model/address.js';
import { usage } from '../model/errors.js';
import type { CoordinatorSettings } from '../model/settings.js';
import type { Client } from './client.js';

const ZOOKEEPER_PORT = 2181;
const ETCD_PORT = 2379;
/** `USER:PASSWORD@`, but not `HOST:PORT/` and a chroot with an `@` in it. */
const LEADING_CREDENTIALS = /^\s*(\w+:\/\/)?[^:/,[]*:(?!\d+\s*[,/]).*@/s;

export function connectorFor(coordinator: CoordinatorSettings, timeoutMs: number): () => Promise<Client> {
  const { address } = coordinator;
  if (coordinator.kind === 'filesystem') {
    if (address.trim() === '') throw usage('bad-address', 'the folder of the filesystem coordinator is empty');
    return async () => (await import('./filesystem.js')).openFilesystem(address);
  }
  const auth = coordinator.auth || undefined;
  if (auth !== undefined && auth.indexOf(':') < 1) {
    throw usage('bad-coordinator-auth', `the credentials for ${coordinator.kind} must have the form USER:PASSWORD`);
  }
  // Before the list is cut at commas and slashes, which would put half a password in a message.
  if (LEADING_CREDENTIALS.test(address)) {
    throw usage('bad-address', `the address of ${coordinator.kind} cannot hold a user and password`, {
      hint: `give them as --${coordinator.kind}-auth USER:PASSWORD`,
    });
  }
  if (coordinator.kind === 'etcd') {
    if (/https:\/\//i.test(address)) throw usage('bad-address', 'etcd over TLS is not supported, as in Codis 3.2');
    const hosts = hostsOf(coordinator);
    return async () => (await import('./etcd.js')).openEtcd({ hosts, auth, timeoutMs });
  }
  if (address.includes('://'))
    throw usage('bad-address', 'write ZooKeeper as HOST:PORT[,HOST:PORT][/CHROOT], not a URL');
  const hosts = hostsOf(coordinator);
  const chroot = parseChroot(address.replace(/^[^/]*/, ''));
  return async () => (await import('./zookeeper.js')).connectZooKeeper(hosts, { chroot, auth, timeoutMs });
}

export function hostsOf({ kind, address }: Exclude<CoordinatorSettings, { kind: 'filesystem' }>): Address[] {
  if (kind === 'etcd') return parseAddressList(address.replace(/http:\/\/|\/\s*(?=,|$)/gi, ''), ETCD_PORT);
  return parseAddressList(address.replace(/\/.*/s, ''), ZOOKEEPER_PORT);
}

function parseChroot(text: string): string {
  const chroot = text.trim().replace(/\/$/, '');
  const names = chroot.split('/').slice(1);
  if (names.some((name) => /^\.{0,2}$|[,\p{Cc}]/u.test(name))) {
    throw usage(
      'bad-address',
      'what follows the hosts is not a chroot: write one path, such as /codis, after the last',
    );
  }
  return chroot;
}
