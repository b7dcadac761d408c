/** The target, as the place where followers put their keys. */
import type { Reply } from '../../clients/redis.js';
import type { Destination, KeyCommand, MemberType } from '../../transfer/redis/destination.js';
import type { ServerTraits } from '../../transfer/redis/server-traits.js';
import type { Databases } from '../databases.js';
import { CopyWriter } from './copy-writer.js';
import type { Ledger } from './ledger.js';
import type { LostClaims } from './lost-claims.js';
import type { Target } from './target.js';

/** Every database here is one of Codis's. */
export class TargetDestination implements Destination {
  private readonly writers = new Map<number, CopyWriter>();

  constructor(
    readonly target: Target,
    readonly databases: Databases,
    readonly mayEvict: boolean,
    private readonly lostClaims: LostClaims,
    /** This is the first copy, so a key can be created without asking first whose it is. */
    public expectNew: boolean,
  ) {}

  get name(): string {
    return `the target ${this.target.name}`;
  }

  get storeStrings(): Destination['storeStrings'] {
    return this.expectNew ? (database, strings) => this.writerOf(database).storeStrings(strings) : undefined;
  }

  send(database: number, commands: readonly KeyCommand[], timeoutMs?: number): Promise<Reply[]> {
    return this.writerOf(database).send(commands, { expectNew: this.expectNew, timeoutMs });
  }

  deleteKeys(database: number, keys: readonly Buffer[]): Promise<void> {
    return this.writerOf(database).deleteKeys(keys);
  }

  deleteMembers(database: number, key: Buffer, type: MemberType, members: readonly Buffer[]): Promise<void> {
    return this.writerOf(database).deleteMembers(key, type, members);
  }

  traitsFor(key: Buffer): ServerTraits {
    return this.target.traitsFor(key);
  }

  ledgerOf(database: number): Ledger {
    return this.writerOf(database).ledger;
  }

  private writerOf(database: number): CopyWriter {
    const writer =
      this.writers.get(database) ?? new CopyWriter(this.target, this.databases.onTarget(database), this.lostClaims);
    this.writers.set(database, writer);
    return writer;
  }
}
