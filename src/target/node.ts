/** One master of the target, and the connections to it. */
import { randomUUID } from 'node:crypto';
import { isIP } from 'node:net';
import { checkServerIdentity, createSecureContext } from 'node:tls';
import type { ConnectionOptions } from 'node:tls';
import { bulkRequestOf } from '../clients/bulk.js';
import type { BulkReply, Command } from '../clients/bulk.js';
import { isReplyError, RedisConnection } from '../clients/redis.js';
import type { RedisOptions } from '../clients/redis.js';
import { Remotes } from '../clients/remotes.js';
import { asText } from '../clients/resp.js';
import type { Reply } from '../clients/resp.js';
import { readInfo } from '../clients/server-info.js';
import type { ServerInfo } from '../clients/server-info.js';
import { parseAddress } from '../model/address.js';
import { failed, hasCode, messageOf, refused, usage } from '../model/errors.js';
import type { CodisError } from '../model/errors.js';
import type { Reporter } from '../model/progress.js';
import { allEnded } from '../model/stop.js';
import { Cluster } from '../product/cluster.js';
import { readSettledSources } from '../product/sources.js';
import type { SourceGroup } from '../product/sources.js';
import { ServerKeyspace } from '../transfer/redis/server-keyspace.js';
import { readTraits } from '../transfer/redis/server-traits.js';
import type { ServerTraits } from '../transfer/redis/server-traits.js';
import { describeTarget, parseTargetUrl } from './url.js';
import type { TargetUrl } from './url.js';

export interface TargetAccess {
  readonly url: TargetUrl;
  /** The contents of `--tls-ca`, `--tls-cert` and `--tls-key`. */
  readonly certificates: Pick<ConnectionOptions, 'ca' | 'cert' | 'key'>;
  /** `--tls-server-name`. */
  readonly serverName?: string;
  readonly timeoutMs: number;
  /** Names our keys and connections there, so that several products can go to one target. */
  readonly product: string;
  /** The URLs at which a version before 2.0 may have left a ledger of this product. */
  readonly earlierTargets?: readonly string[];
  readonly report: Reporter;
  /** For a Codis product: reads its masters. It gives undefined while slots move. */
  readonly readGroups?: () => Promise<readonly SourceGroup[] | undefined>;
  /** Only for the one command that writes copies: it closes the connections of any that did before it. */
  readonly takesOver?: boolean;
  /** For a thread of that command: a later one closes its connections too. */
  readonly writesBeside?: boolean;
  /** Any key there may be overwritten or deleted, so no ledger says which: a product that is cut over serves none. */
  readonly ownsEveryKey?: boolean;
}

const ACL_HINT = 'give the user in the URL that right, with ACL SETUSER';
const KEEP_ALIVE_MS = 10_000;
/** Servers have 16 by default, and each costs a round trip. */
const MAX_DATABASES = 256;

export class TargetNode {
  /** Those that were attached when it was last asked. */
  replicaCount: number;
  /** Its INFO, as of the last `confirmUnchanged`. */
  latest: ServerInfo;
  private readonly writers = new Map<number, Promise<RedisConnection>>();
  private reading: Promise<ServerKeyspace> | undefined;
  private readonly writerName: string;
  private earlierWritersClosed: Promise<void> | undefined;
  private closed = false;
  /** A service closes idle connections, and to lose one costs a whole copy. Whoever uses them next sees a failure. */
  private readonly keepAlive = setInterval(
    () => void this.confirmUnchanged().catch(() => undefined),
    KEEP_ALIVE_MS,
  ).unref();

  private constructor(
    private readonly access: TargetAccess,
    /** Stays on database 0. */
    readonly control: RedisConnection,
    /** As when it was first seen. */
    readonly info: ServerInfo,
    readonly traits: ServerTraits,
  ) {
    this.writerName =
      access.takesOver || access.writesBeside ? `${writerPrefix(access)}${randomUUID()}` : 'codis-admin';
    [this.replicaCount, this.latest] = [info.onlineReplicas, info];
  }

  static async open(access: TargetAccess, address: string): Promise<TargetNode> {
    const control = await connectToTarget(access, address);
    try {
      return new TargetNode(access, control, await readInfo(control), await readTraits(control));
    } catch (error) {
      control.close();
      throw error;
    }
  }

  get address(): string {
    return this.control.address;
  }

  /** The caller closes it. None is kept, since days may pass between two scans. */
  connect(): Promise<RedisConnection> {
    return connectToTarget(this.access, this.address);
  }

  /** One for each database: behind a SELECT that failed, commands in bulk would write into the wrong one. */
  writer(database: number): Promise<RedisConnection> {
    return this.openOnce(database, async () => {
      if (this.access.takesOver) await (this.earlierWritersClosed ??= this.closeEarlierWriters());
      const connection = await this.connect();
      try {
        await connection.select(database);
        await connection.call(['CLIENT', 'SETNAME', this.writerName]).catch((error: unknown) => {
          if (!isReplyError(error)) throw error;
        });
        await connection.startBulk();
        return connection;
      } catch (error) {
        connection.close();
        throw error;
      }
    });
  }

  /** For reads by scripts, on a connection of their own. */
  keyspace(): Promise<ServerKeyspace> {
    if (this.closed) return Promise.reject(this.wasClosed());
    return (this.reading ??= this.connect().then((connection) => new ServerKeyspace(connection)));
  }

  /** Those that have keys. Some services leave that out of INFO, and each is then asked for its size. */
  async databases(): Promise<number[]> {
    const { keyspace } = await readInfo(this.control, 'keyspace');
    if (keyspace.size > 0) return [...keyspace.keys()];
    const [connection, found] = [await this.connect(), [] as number[]];
    try {
      for (let database = 0; database < MAX_DATABASES; database++) {
        if (Number(await connection.callIn(database, ['DBSIZE'])) > 0) found.push(database);
      }
    } catch (error) {
      if (!isReplyError(error, /DB index|SELECT|cluster mode/i)) throw error;
    } finally {
      connection.close();
    }
    return found;
  }

  /** Gives the milliseconds of one round trip. */
  async ping(): Promise<number> {
    const since = performance.now();
    await this.control.call(['PING']);
    return performance.now() - since;
  }

  /** Fails unless it is still the master that took our writes. It also keeps the idle connections open. */
  async confirmUnchanged(): Promise<ServerInfo> {
    const pings = [...this.writers.values()].map(async (writer) =>
      (await writer).callInBulk(bulkRequestOf([['PING']])),
    );
    const [info] = await Promise.all([readInfo(this.control), allEnded(pings)]);
    [this.replicaCount, this.latest] = [info.onlineReplicas, info];
    // The id changes with each promotion, so this also shows a failover there and back.
    if (info.isMaster && info.fields.get('master_replid') === this.info.fields.get('master_replid')) return info;
    throw failed('target-changed', `${describeTarget(this.access.url, this.address)} has failed over`);
  }

  close(): void {
    this.closed = true;
    clearInterval(this.keepAlive);
    this.control.close();
    this.reading?.then(({ connection }) => connection.close()).catch(() => undefined);
    for (const opening of this.writers.values()) {
      opening.then((connection) => connection.close()).catch(() => undefined);
    }
  }

  /** Writes of a connection that was given up, or of a killed run, may still be on their way, to land on newer ones. */
  private async closeEarlierWriters(): Promise<void> {
    try {
      for (const [, id = '', name = ''] of (await this.control.text(['CLIENT', 'LIST'])).matchAll(
        /^id=(\d+) .*? name=(\S*)/gm,
      )) {
        if (name.startsWith(writerPrefix(this.access))) await this.control.call(['CLIENT', 'KILL', 'ID', id]);
      }
    } catch (error) {
      if (!isReplyError(error)) throw error;
      this.access.report.warn(
        `${describeTarget(this.access.url)} allows no CLIENT LIST or CLIENT KILL, so a write that the network delays past a reconnection ` +
          'is caught only if it arrives before the last comparison',
      );
    }
  }

  private wasClosed(): CodisError {
    return failed('target-changed', `the connection to ${this.address} was closed`);
  }

  private openOnce(database: number, open: () => Promise<RedisConnection>): Promise<RedisConnection> {
    if (this.closed) return Promise.reject(this.wasClosed());
    const opening = this.writers.get(database) ?? open();
    this.writers.set(database, opening);
    return opening;
  }
}

export async function connectToTarget(access: TargetAccess, address: string): Promise<RedisConnection> {
  try {
    return await RedisConnection.open(address, connectionOptions(access, address));
  } catch (error) {
    if (hasCode(error, 'auth-failed')) throw loginRefused(access, address, messageOf(error.cause));
    if (!hasCode(error, 'server-unreachable')) throw error;
    if (/altnames|is not cert's CN/.test(error.message))
      throw error.withHint('give a name that the certificate has, with --tls-server-name');
    throw error.withHint(
      access.url.secure
        ? 'check the URL; a private authority needs --tls-ca, and a client certificate --tls-cert and --tls-key'
        : 'check the URL; a server that speaks TLS needs rediss://',
    );
  }
}

function loginRefused({ url }: TargetAccess, address: string, reply: string): CodisError {
  if (/without any password|no password is set/.test(reply)) {
    return refused('auth-failed', `${address} wants no password, and was given one`, {
      hint: 'leave it out of the URL, and unset CODIS_CUTOVER_AUTH',
    });
  }
  return refused('auth-failed', `${address} wants ${url.auth === '' ? 'a password' : 'another user or password'}`, {
    hint: 'put the password in CODIS_CUTOVER_AUTH; for a user, write redis://USER@HOST:PORT',
  });
}

/** Turns an error reply into what `RedisConnection` would have thrown. */
export function replyError(peer: string, [name]: Command, answer: BulkReply | undefined): CodisError {
  // An unknown command is echoed with its arguments, which can hold the password.
  const reply = (answer instanceof Error ? answer.message : asText(answer)).replace(
    /,? with args beginning with.*/s,
    '',
  );
  if (reply.startsWith('OOM')) {
    return failed('target-full', `${peer} is out of memory`, {
      hint: 'give it more memory or more masters, then run the command again',
    });
  }
  return failed('redis-error', `${peer} refused ${String(name)}: ${reply}`, {
    cause: reply,
    hint: reply.startsWith('NOPERM') ? ACL_HINT : 'mend that on the server, then run the command again',
  });
}

export function repliesOf(peer: string, commands: readonly Command[], answers: readonly BulkReply[]): Reply[] {
  const refusal = answers.findIndex((answer) => answer instanceof Error);
  if (refusal >= 0) throw replyError(peer, commands[refusal] ?? [], answers[refusal]);
  return answers as Reply[];
}

function writerPrefix({ product }: TargetAccess): string {
  return `codis-admin:cutover:${product}:`;
}

function connectionOptions(access: TargetAccess, address: string): RedisOptions {
  const { url, timeoutMs } = access;
  const tls = url.secure ? tlsOptions(access, address) : undefined;
  return { auth: url.auth, user: url.user, timeoutMs, tls, aclHint: ACL_HINT };
}

function tlsOptions({ url, certificates, serverName }: TargetAccess, address: string): ConnectionOptions {
  if (serverName !== undefined) {
    return {
      ...certificates,
      // The handshake can carry no IP address.
      servername: isIP(serverName) === 0 ? serverName : undefined,
      checkServerIdentity: (_, certificate) => checkServerIdentity(serverName, certificate),
    };
  }
  // A service may announce its nodes by IP, with a certificate for the name in the URL.
  const servername = [address, url.address].map((each) => parseAddress(each).host).find((host) => isIP(host) === 0);
  return { ...certificates, servername };
}

/** For reading and following the servers as a source. The caller closes it. */
export function remotesOf(access: TargetAccess): Remotes {
  return new Remotes(access.url, access.timeoutMs, (address) => connectionOptions(access, address).tls);
}

/** This product itself, as one end of a copy. `copyName` names the copy's keys and connections there. */
export function productAccess(cluster: Cluster, copyName: string): TargetAccess {
  const { auth, user, timeoutMs } = cluster.settings;
  const url = { address: '', secure: false, auth, user };
  const readGroups = (): Promise<SourceGroup[] | undefined> => readSettledSources(cluster);
  return { url, certificates: {}, timeoutMs, product: copyName, report: cluster.report, readGroups };
}

export interface TargetLogin {
  readonly url: string;
  /** `CODIS_CUTOVER_AUTH`. */
  readonly auth: string | undefined;
  /** `CODIS_CUTOVER_COORDINATOR_AUTH`, for another product's coordinator. */
  readonly coordinatorAuth?: string;
  /** For a URL that names none. */
  readonly user?: string;
  readonly certificates: TargetAccess['certificates'];
  readonly serverName?: string;
}

export function targetAccess(cluster: Cluster, product: string, login: TargetLogin): TargetAccess {
  const { settings, report } = cluster;
  const parsed = parseTargetUrl(login.url, login.auth);
  const url = { ...parsed, user: parsed.user ?? login.user };
  const { certificates, serverName } = login;
  const { ca, cert, key } = certificates;
  if (!url.secure && (ca ?? cert ?? key ?? serverName) !== undefined) {
    throw usage('usage', 'the TLS options need a server that speaks TLS', { hint: `write rediss://${url.address}` });
  }
  if ((cert === undefined) !== (key === undefined)) {
    throw usage('usage', '--tls-cert and --tls-key go together', { hint: 'pass both, or neither' });
  }
  try {
    if (url.secure) createSecureContext(certificates);
  } catch (error) {
    throw usage('bad-certificate', `the TLS files cannot be used: ${messageOf(error)}`, {
      hint: 'give them in PEM form, with no passphrase on the key',
    });
  }
  const access = { url, certificates, serverName, timeoutMs: settings.timeoutMs, product, report };
  if (url.codis === undefined) return access;
  const coordinator = { ...url.codis.coordinator, auth: login.coordinatorAuth };
  const other = cluster.openOther({ coordinator, product: url.codis.product, auth: url.auth, user: url.user });
  return { ...access, readGroups: () => readSettledSources(other) };
}
