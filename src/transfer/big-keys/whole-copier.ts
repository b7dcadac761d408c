/** Copies a value that no commands can build: a module's type, or a string that is longer than the target lets one grow. */
import { LENGTH_COMMANDS } from '../../clients/measure.js';
import type { SizedKey } from '../redis/key-reader.js';
import { noRoomToRead } from '../redis/page-reader.js';
import type { ServerTraits } from '../redis/server-traits.js';
import { sameModuleValue } from '../values/modules.js';
import { sameString } from '../values/sequences.js';
import { CopyInvalid } from './key-ends.js';
import type { KeyEnds, PartCopier } from './key-ends.js';

/** To dump this much holds a server for some tens of milliseconds. */
export const MOST_DUMPED_STRING_BYTES = 8 * 1024 * 1024;

/** A dump is compressed, so it can fit where the string itself does not. */
export function mustGoWhole({ type, length }: SizedKey, { setting, bytes }: ServerTraits['sizeLimit']): boolean {
  return type === 'string' ? setting === 'proto-max-bulk-len' && length > bytes : !(type in LENGTH_COMMANDS);
}

export class WholeCopier implements PartCopier {
  readonly hasSameLength = true;
  private isCopied = false;
  private needsComparison = false;

  constructor(
    private readonly ends: KeyEnds,
    private readonly size: SizedKey,
  ) {}

  get backlog(): number {
    return this.isCopied && !this.needsComparison ? 0 : Infinity;
  }

  written(): boolean {
    return false;
  }

  compare(): void {
    this.needsComparison = true;
  }

  async step(): Promise<number> {
    const { ends, size } = this;
    if (!this.isCopied) await this.copy();
    if (this.needsComparison) {
      const readers = [ends.source, ends.target] as const;
      const isSame =
        size.type === 'string' ? sameString(readers, size.key, 0) : sameModuleValue(readers, size.key, size.type);
      if (!(await isSame)) throw new CopyInvalid('differs');
      this.needsComparison = false;
    }
    return 1;
  }

  private async copy(): Promise<void> {
    const { ends, size } = this;
    const { database, key, writer, server, source } = ends;
    if (size.type === 'string' && size.length > MOST_DUMPED_STRING_BYTES) throw writer.tooLarge(key, size.length);
    await source.room.refresh();
    if (size.bytes > source.room.largestReply) throw noRoomToRead(source.name, key, size.bytes);
    const value = await server.reader.readValue(database, size, true);
    if (value === undefined) throw new CopyInvalid('outrun');
    ends.hasWritten = true;
    await writer.store(database, [{ ...value, deadline: 'never' }], server.reader.timeoutFor(size.bytes));
    [this.isCopied, this.needsComparison] = [true, ends.readsBack];
  }
}
