/**
 * A second connection that subscribes to a server's keyspace events. It has no order with the replication stream, but
 * both carry the same markers. So each side is held until both have passed the next one.
 */
import { scriptCommandOf } from '../../clients/monitor.js';
import type { RedisConnection, Reply } from '../../clients/redis.js';
import { replyReader } from '../../clients/resp.js';
import type { Words } from './feed.js';
import { EVENT_PATTERN, eventReader } from './notifications.js';
import type { KeyEvent } from './notifications.js';
import { refusal } from './replica-handshake.js';
import { SILENT_COMMANDS } from './silent-commands.js';
import type { StreamItem } from './write-reporter.js';

export const MARKER_CHANNEL = 'codis-admin:feed';

/** What the side channel had between two markers. */
export interface SideWindow {
  readonly events: KeyEvent[];
  /** What scripts ran that sends no event. Only under MONITOR. */
  readonly silent: { database: number; words: Words }[];
}

export interface SideListener {
  between(items: StreamItem[], side: SideWindow, marker: string): void;
  failed(error: unknown): void;
}

/** Matches the start of a line of MONITOR. */
const SILENT_IN_SCRIPT = new RegExp(`^[\\d.]+ \\[\\d+ lua\\] "(${SILENT_COMMANDS.join('|')})"`, 'i');
const LINE_START_BYTES = 48;

export class SideChannel {
  private subscribed: RedisConnection | undefined;
  private items: StreamItem[] | undefined;
  private side: SideWindow | undefined;
  private readonly closedItems: [StreamItem[], string][] = [];
  private readonly closedSides: SideWindow[] = [];
  private readonly readEvent: ReturnType<typeof eventReader>;
  /** MONITOR shows a command before it runs, so the events that follow its line are its own. */
  private lastLine: Buffer | undefined;
  private lastCommand: Words | undefined;

  /** It begins at the marker `first`. A monitor also gets the command behind each event, which slows the server. */
  constructor(
    private readonly first: string,
    private readonly isMonitor: boolean,
    private readonly listener: SideListener,
  ) {
    this.readEvent = eventReader(!isMonitor);
  }

  get isWaiting(): boolean {
    const { items = [], side } = this;
    return items.length > 0 || (side !== undefined && side.events.length + side.silent.length > 0);
  }

  async subscribe(connection: RedisConnection): Promise<void> {
    const { isMonitor } = this;
    // Also a monitor, since the server then limits its buffer as a subscriber's.
    const commands = [...(isMonitor ? ['MONITOR'] : []), `PSUBSCRIBE ${EVENT_PATTERN}`, `SUBSCRIBE ${MARKER_CHANNEL}`];
    await new Promise<void>((resolve, reject) => {
      const read = replyReader((reply) => {
        if (reply instanceof Error) reject(refusal(connection, isMonitor ? 'MONITOR' : 'PSUBSCRIBE', reply.message));
        else if (Array.isArray(reply) && reply.length === 3 && String(reply[0]) === 'subscribe') resolve();
        else this.receive(reply);
      });
      const onBytes = (bytes: Buffer): void => {
        try {
          if (connection.isOpen) read(bytes);
        } catch (error) {
          this.listener.failed(error);
        }
      };
      connection.stream(commands.join('\r\n'), onBytes).catch((error: Error) => {
        reject(error);
        if (this.subscribed !== undefined) this.listener.failed(error);
      });
    });
    this.subscribed = connection;
  }

  /** Hangs up, and passes on what it holds of the replication stream without waiting for the events. */
  end(onItem: (item: StreamItem) => void, onMarker: (marker: string) => void): void {
    const { subscribed } = this;
    this.subscribed = undefined;
    subscribed?.close();
    for (const [items, marker] of this.closedItems.splice(0)) {
      items.forEach(onItem);
      onMarker(marker);
    }
    this.items?.forEach(onItem);
  }

  /** False before the first marker. */
  holdItem(item: StreamItem): boolean {
    return this.items?.push(item) !== undefined;
  }

  /** Takes each marker of the replication stream. False up to the first. */
  holdMarker(marker: string): boolean {
    const { items } = this;
    if (items !== undefined || marker === this.first) this.items = [];
    if (items === undefined) return false;
    this.closedItems.push([items, marker]);
    this.deliver();
    return true;
  }

  private receive(reply: Reply): void {
    if (Buffer.isBuffer(reply)) return this.receiveLine(reply);
    const words = reply as Buffer[];
    if (words.length === 3) return this.receiveMarker(String(words[2]));
    const event = this.side && this.readEvent(words[2] as Buffer, words[3] as Buffer);
    if (event === undefined) return;
    if (this.lastLine !== undefined) this.lastCommand = scriptCommandOf(this.lastLine)?.words;
    this.lastLine = undefined;
    event.command = this.lastCommand;
    this.side?.events.push(event);
  }

  private receiveLine(line: Buffer): void {
    this.lastLine = line;
    const silent = SILENT_IN_SCRIPT.test(line.toString('latin1', 0, LINE_START_BYTES)) && scriptCommandOf(line);
    if (silent) this.side?.silent.push(silent);
  }

  private receiveMarker(marker: string): void {
    const { side } = this;
    if (side !== undefined || marker === this.first) this.side = { events: [], silent: [] };
    if (side === undefined) return;
    this.closedSides.push(side);
    this.deliver();
  }

  private deliver(): void {
    while (this.closedItems.length > 0 && this.closedSides.length > 0) {
      const [items, marker] = this.closedItems.shift() as [StreamItem[], string];
      this.listener.between(items, this.closedSides.shift() as SideWindow, marker);
    }
  }
}
