/** What the copiers of all types share: their interface, and access to a big key and its copy. */
import type { Argument, Reply } from '../../clients/resp.js';
import { sum } from '../../model/quantities.js';
import type { Words } from '../feeds/feed.js';
import type { Feed } from '../interfaces.js';
import type { KeyCommand, KeyWriter } from '../redis/destination.js';
import { bytesIn, MemberReader } from '../redis/page-reader.js';
import type { Call, MemberType } from '../redis/page-reader.js';
import type { ServerSource } from '../redis/server-source.js';

export type StepFeed = Omit<Feed, 'close'>;

/** Copies a value of one type onto a key that does not exist, and keeps it equal. The TTL is not its concern. */
export interface PartCopier {
  /** About how many parts are left; Infinity until it has been through the value, to copy or to compare it. */
  readonly dirtyCount: number;
  /** False if it cannot tell what the command has changed. `name` is in capitals. */
  written(name: string, words: Words): boolean;
  /** Called first for each write. True if the write only removed fields that expire on the copy by themselves. */
  isExpiry?(name: string, words: Words): boolean;
  readonly isExpiring?: boolean;
  /** Some group of a stream has changed. */
  groupsWritten?(): void;
  /** Before the first step: goes on from a copy that exists. False if that cannot be repaired in place. */
  adopt?(): Promise<boolean>;
  /** Makes the next steps compare all that has been copied. Call it between steps. */
  compare(): void;
  /** Returns how many parts it did. */
  step(feed: StepFeed): Promise<number>;
  /** Whether the copy's length was the source's in the last step. Meaningful only if nothing was written meanwhile. */
  readonly hasSameLength: boolean;
}

/** The copy must be made again. */
export class CopyInvalid extends Error {
  /** `outrun`: the writes came faster than they could be applied. `differs`: no write explains what the copy holds. */
  constructor(readonly reason: 'outrun' | 'differs') {
    super(`the copy of a big key is invalid: ${reason}`);
  }
}

export class KeyPair {
  readonly source: MemberReader;
  readonly target: MemberReader;
  /** Whatever is written must be read back. */
  verifiesWrites = false;
  /** Set by each write to the copy. */
  hasWritten = false;
  /** The name under which the copy is being built, if that is not the key's. */
  private staged: Buffer | undefined;

  constructor(
    readonly database: number,
    readonly key: Buffer,
    readonly server: Pick<ServerSource, 'name' | 'reader' | 'roundTripMs' | 'wantCommands'>,
    readonly writer: KeyWriter,
  ) {
    const { reader } = server;
    const { destination } = writer;
    const { direct, room } = destination;
    this.source = new MemberReader((command) => reader.source.callIn(database, command), {
      name: `server ${server.name}`,
      room: reader.room,
      targetRoom: room,
      hasScripts: reader.traits.hasScripts,
    });
    const read: Call = direct ? (command) => direct.call(database, command) : this.batchedRead();
    this.target = new MemberReader(read, { name: destination.name, room, hasScripts: writer.takesPacks });
  }

  /** Runs the commands in order; reads may be among them. `bytes` is by how much the copy may grow. */
  async write(commands: readonly KeyCommand[], bytes = sum(commands.map(bytesIn))): Promise<Reply[]> {
    if (commands.length === 0) return [];
    if (bytes > 0) await this.writer.destination.admit?.(bytes);
    this.hasWritten = true;
    return this.writer.send(this.database, this.aimed(commands));
  }

  /** The key keeps its old value on the destination until a pass has ended. */
  get isStaging(): boolean {
    return this.writer.destination.stage !== undefined;
  }

  /** For a destination that stages: the copy starts from nothing, under another name until `publish`. */
  async stage(feed: StepFeed): Promise<void> {
    this.staged = await this.writer.destination.stage?.(this.database, this.key);
    if (this.staged === undefined) await this.deleteCopy(feed);
  }

  /** Gives a whole copy the key's name. */
  async publish(): Promise<void> {
    if (this.staged === undefined) return;
    await this.writer.send(this.database, [['RENAME', this.staged, this.key]]);
    this.staged = undefined;
  }

  /** Drops what a pass has built. The old value is left to whatever copies the key next, or finds it gone. */
  async dropStaged(feed: StepFeed): Promise<void> {
    const { staged } = this;
    this.staged = undefined;
    await Promise.all([staged && this.writer.destination.deleteKeys(this.database, [staged]), feed.barrier()]);
  }

  /** The barrier comes first: it fails if the source was flushed, in which case this is the last copy. */
  async deleteCopy(feed: StepFeed): Promise<void> {
    const [exists] = await Promise.all([this.target.call(['EXISTS', this.key]), feed.barrier()]);
    if (String(exists) === '0') return;
    this.hasWritten = true;
    await this.writer.destination.deleteKeys(this.database, [this.key]);
  }

  async deleteMembers(feed: StepFeed, type: MemberType, members: readonly Buffer[]): Promise<void> {
    if (members.length === 0) return;
    await feed.barrier();
    this.hasWritten = true;
    await this.writer.destination.deleteMembers(this.database, this.staged ?? this.key, type, members);
  }

  /** By identity, since a member may be spelled like the key. */
  private aimed(commands: readonly KeyCommand[]): readonly KeyCommand[] {
    const { key, staged } = this;
    if (staged === undefined) return commands;
    return commands.map((command) => command.map((word) => (word === key ? staged : word)) as unknown as KeyCommand);
  }

  /** A cluster takes one batch for a key at a time, so the reads of one turn go together. */
  private batchedRead(): Call {
    let batch: { commands: (readonly Argument[])[]; replies: Promise<Reply[]> } | undefined;
    return async (command) => {
      if (batch === undefined) {
        const commands: (readonly Argument[])[] = [];
        const replies = Promise.resolve().then(() => {
          batch = undefined;
          return this.writer.destination.send(this.database, this.aimed(commands as KeyCommand[]));
        });
        batch = { commands, replies };
      }
      const index = batch.commands.push(command) - 1;
      return (await batch.replies)[index] ?? null;
    };
  }
}
