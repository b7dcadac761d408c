/**
 * A copy that starts again has missed writes to the source, and sends whatever differs. But the target serves too, so a
 * key may differ because a client has written it there. Only a feed on the target that has lasted tells which it is.
 */
import type { Remotes } from '../clients/remotes.js';
import { CodisError, failed } from '../model/errors.js';
import type { KeyFilter } from '../model/glob.js';
import { describeKeys, isOwnKey } from '../model/keys.js';
import { allEnded } from '../model/stop.js';
import { TargetSink } from '../sync/sink.js';
import type { SinkOptions } from '../sync/sink.js';
import type { SinkParts } from '../sync/sync.js';
import type { TargetClient } from '../target/client.js';
import { fingerprintOf } from '../target/ledger.js';
import { remotesOf } from '../target/node.js';
import type { TargetAccess } from '../target/node.js';
import { ServerFeed } from '../transfer/feeds/server-feed.js';
import type { Difference, KeyWrite, Page } from '../transfer/interfaces.js';
import type { ServerSource } from '../transfer/redis/server-source.js';

/** Their fingerprints take some 40 MB. */
const MAX_KEYS = 1_000_000;

/** The keys of the target that someone has written since this run last did. One for a whole run. */
export class ClientWrites {
  private readonly remotes: Remotes;
  private readonly feeds = new Map<string, ServerFeed>();
  private readonly written = new Set<number>();
  private state: 'unwatched' | 'watched' | 'broken' = 'unwatched';
  private forgetting: Promise<unknown> = Promise.resolve();

  constructor(
    private readonly access: TargetAccess,
    private readonly filter: KeyFilter | undefined,
    private readonly signal: AbortSignal,
  ) {
    this.remotes = remotesOf(access);
  }

  /** Call it before each start of the engine. The copy goes on without it where the target allows no feed. */
  async watch(target: TargetClient): Promise<void> {
    const masters = (await target.masters()).map(({ address }) => address);
    if (this.state === 'unwatched') {
      this.state = 'watched';
      const context = { remotes: this.remotes, report: this.access.report, signal: this.signal };
      const start = async (master: string): Promise<unknown> =>
        this.feeds.set(master, await ServerFeed.start(context, master, (write) => this.note(write), { role: 'sink' }));
      await allEnded(masters.map(start)).catch((error: unknown) => {
        if (!(error instanceof CodisError)) throw error;
      });
    }
    if (!masters.every((master) => this.feeds.has(master))) this.state = 'broken';
  }

  /** Takes the keys that the run has just written itself, which the feeds report too. */
  forget(fingerprints: readonly number[]): void {
    if (this.state !== 'watched' || fingerprints.length === 0) return;
    const forgotten = this.barrier().then(() => fingerprints.forEach((each) => this.written.delete(each)));
    this.forgetting = this.forgetting.then(() => forgotten);
  }

  /** Those of the keys that a client has written. Undefined if that cannot be told. */
  async among(keys: readonly Buffer[]): Promise<Buffer[] | undefined> {
    await Promise.all([this.barrier(), this.forgetting]);
    return this.state === 'watched' ? keys.filter((key) => this.written.has(fingerprintOf(key))) : undefined;
  }

  async close(): Promise<void> {
    await Promise.all([...this.feeds.values()].map((feed) => feed.close()));
    this.remotes.close();
  }

  private note({ key }: KeyWrite): void {
    if (this.state !== 'watched' || isOwnKey(key) || this.filter?.matches(key) === false) return;
    if (this.written.add(fingerprintOf(key)).size > MAX_KEYS) this.state = 'broken';
  }

  private async barrier(): Promise<void> {
    if (this.state !== 'watched') return;
    await Promise.all([...this.feeds.values()].map((feed) => feed.barrier())).catch(() => (this.state = 'broken'));
  }
}

/** For a copy without `--replace`: it stops at a key that differs, unless no client has written that on the target. */
export class GuardedSink extends TargetSink {
  /** Fingerprints of the keys that the source has written since this start of the engine. */
  private readonly dirty = new Set<number>();

  constructor(
    private readonly parts: SinkParts,
    options: Pick<SinkOptions, 'mayEvict' | 'ledgerEviction'>,
    private readonly clientWrites: ClientWrites,
    /** Writes to the source have been missed, so the engine copies whatever differs. */
    private readonly isCatchingUp: () => boolean,
  ) {
    super(parts.context, parts.sides, parts.strays, { ...parts, ...options });
    this.destination.onWritten = (fingerprints) => clientWrites.forget(fingerprints);
    parts.sides.onWrite = (_, { key }) => {
      if (this.dirty.size < MAX_KEYS) this.dirty.add(fingerprintOf(key));
    };
  }

  override async compare(source: ServerSource, page: Page): Promise<Difference[]> {
    const found = await super.compare(source, page);
    await this.refuseClientWrites({ ...page, keys: found.map(({ key }) => key) });
    return found;
  }

  override async copiesAmong(page: Page): Promise<readonly Buffer[]> {
    const copies = await super.copiesAmong(page);
    await this.refuseClientWrites({ ...page, keys: copies });
    return copies;
  }

  private async refuseClientWrites({ database, keys }: Page): Promise<void> {
    if (keys.length === 0) return;
    const known = await this.clientWrites.among(keys);
    const suspects = await this.unexplained(known ?? (this.isCatchingUp() ? keys : []));
    if (suspects.length === 0) return;
    // A key that is gone may have expired, or may never have been copied.
    const exists = await this.destination.ledgerOf(database).call(suspects.map((key) => ['EXISTS', key]));
    const written = suspects.filter((_, index) => exists[index] === 1);
    if (written.length === 0) return;
    const cause = `a client or a move ${known === undefined ? 'may have' : 'has'} written ${describeKeys(written)}`;
    throw failed('key-conflict', `${this.name} differs from the source, and ${cause} there`, {
      hint: 'if the source is right, run the command again with --replace; or narrow --match',
    });
  }

  /** A key that the source has just written differs for that reason, and is copied again in any case. */
  private async unexplained(keys: readonly Buffer[]): Promise<Buffer[]> {
    if (keys.length === 0) return [];
    const { sides } = this.parts;
    await allEnded(sides.sources.map((source) => sides.server(source).barrier()));
    return keys.filter((key) => !this.dirty.has(fingerprintOf(key)));
  }
}
