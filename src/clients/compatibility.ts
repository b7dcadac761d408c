/** Which servers can replicate which. A replica empties itself before it finds that it cannot read the master's dump. */
import type { ServerInfo } from './server-info.js';

/** Valkey began as this version of Redis, and kept its dump format until Valkey 9. */
const FORK = rank('7.2');
const OWN_FORMAT = rank('9.0');

/** Data loads only upward: a newer server may write an encoding or a command that an older one lacks. */
export function canLoad(replica: ServerInfo, master: ServerInfo): boolean {
  const [replicaValkey, masterValkey] = [valkeyVersion(replica), valkeyVersion(master)];
  if (masterValkey === undefined) return (replicaValkey ? FORK : rank(replica.version)) >= rank(master.version);
  if (replicaValkey !== undefined) return rank(replicaValkey) >= rank(masterValkey);
  return rank(masterValkey) < OWN_FORMAT && rank(replica.version) >= FORK;
}

function describeVersion(server: ServerInfo): string {
  const valkey = valkeyVersion(server);
  return valkey === undefined ? `Redis ${server.version}` : `Valkey ${valkey}`;
}

export function describeCannotLoad(replica: ServerInfo, master: ServerInfo): string {
  const named = (server: ServerInfo): string => `${server.address} (${describeVersion(server)})`;
  return `${named(replica)} cannot load the data of ${named(master)}`;
}

function valkeyVersion({ fields }: ServerInfo): string | undefined {
  return fields.get('valkey_version');
}

/** Patch releases change no format. */
function rank(version: string): number {
  const [major = 0, minor = 0] = version.split('.').map(Number);
  return major * 1000 + minor;
}
