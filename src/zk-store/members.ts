/**
 * Reads the status of each member of a ZooKeeper or etcd ensemble. It needs no session, so it works while there is no
 * quorum.
 */
import { connect } from 'node:net';
import { httpRequest, socketCause } from '../clients/http.js';
import { formatAddress } from '../model/address.js';
import type { Address } from '../model/address.js';
import type { CoordinatorStatus, MemberStatus } from '../model/coordinator.js';
import { messageOf } from '../model/errors.js';
import { formatDuration } from '../model/quantities.js';
import type { CoordinatorSettings } from '../model/settings.js';
import { hostsOf } from './index.js';
import { ROOT } from './paths.js';

type Member = Omit<MemberStatus, 'address'>;

const ZOOKEEPER_ROLES = ['leader', 'follower', 'observer', 'standalone'] as const;
const MAX_REPLY_LENGTH = 64 * 1024;

/** Undefined for a folder. */
export async function askMembers(
  coordinator: CoordinatorSettings,
  timeoutMs: number,
): Promise<CoordinatorStatus | undefined> {
  if (coordinator.kind === 'filesystem') return undefined;
  const { kind, auth } = coordinator;
  const hosts = new Map(hostsOf(coordinator).map((host) => [formatAddress(host), host]));
  const members = await Promise.all(
    [...hosts].map(async ([address, host]): Promise<MemberStatus> => {
      const asking = kind === 'etcd' ? askEtcd(host, auth || undefined, timeoutMs) : askZooKeeper(host, timeoutMs);
      const member = await asking.catch((error: unknown): Member => {
        return { state: 'unreachable', role: null, latencyMs: null, error: messageOf(error) };
      });
      return { address, ...member };
    }),
  );
  return { kind, quorum: members.some(({ state }) => state === 'up'), members };
}

/** `srvr` is the one four-letter word that ZooKeeper allows by default. */
async function askZooKeeper(host: Address, timeoutMs: number): Promise<Member> {
  const [reply, latencyMs] = await timed(() => sendWord(host, 'srvr', timeoutMs));
  const mode = /^Mode: (\S+)/m.exec(reply)?.[1];
  const role = ZOOKEEPER_ROLES.find((each) => each === mode);
  if (role !== undefined) return { state: 'up', role, latencyMs, error: null };
  if (mode === 'read-only' || reply.includes('not currently serving')) return notServing(latencyMs);
  throw new Error('it does not answer srvr like a ZooKeeper server');
}

function sendWord(host: Address, word: string, timeoutMs: number): Promise<string> {
  return new Promise((resolve, reject) => {
    let reply = '';
    const socket = connect(host, () => socket.write(word));
    const deadline = setTimeout(
      () => socket.destroy(new Error(`no answer in ${formatDuration(timeoutMs)}`)),
      timeoutMs,
    );
    socket.on('data', (data) => {
      reply += data.toString();
      if (reply.length > MAX_REPLY_LENGTH) socket.destroy();
    });
    // The server may reset the connection once it has answered.
    socket.on('error', (error) => reply === '' && reject(new Error(socketCause(error))));
    socket.on('close', () => {
      clearTimeout(deadline);
      resolve(reply);
    });
  });
}

async function askEtcd(host: Address, auth: string | undefined, timeoutMs: number): Promise<Member> {
  const get = async (path: string): Promise<string> =>
    (await httpRequest({ address: formatAddress(host), method: 'GET', path, timeoutMs })).body;
  const { etcdRequester } = await import('./etcd.js');
  const [stats, latencyMs] = await timed(() => get('/v2/stats/self'));
  if (!stats.includes('"leaderInfo"')) throw new Error("it does not serve etcd's v2 API");
  // A member that has lost its peers keeps its last role, so only a request through the leader shows that it serves.
  const isHealthy = /"health":\s*"true"/.test(await get('/health').catch(() => ''));
  // Any alarm makes a member unhealthy, even one that does not concern the v2 API.
  const canRead = (): Promise<boolean> =>
    etcdRequester({ hosts: [host], auth, timeoutMs })('GET', ROOT).then(
      () => true,
      () => false,
    );
  if (!isHealthy && !(await canRead())) return notServing(latencyMs);
  return { state: 'up', role: /"state":\s*"StateLeader"/.test(stats) ? 'leader' : 'follower', latencyMs, error: null };
}

function notServing(latencyMs: number): Member {
  return { state: 'not-serving', role: null, latencyMs, error: 'it runs, and is in no quorum' };
}

async function timed(ask: () => Promise<string>): Promise<[string, number]> {
  const startedAt = performance.now();
  const reply = await ask();
  return [reply, Number((performance.now() - startedAt).toFixed(1))];
}
