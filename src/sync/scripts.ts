/**
 * A server cannot list its cached scripts, so only those that pass in its replication stream can be loaded on a target.
 * Redis 7 sends none, and Redis 3.2 sends only the SHA1 of one that its replicas have.
 */
import { createHash } from 'node:crypto';
import { isReplyError } from '../clients/redis.js';
import { asList, asNumber } from '../clients/resp.js';
import type { Reporter } from '../model/progress.js';
import { counted } from '../model/quantities.js';
import { allEnded } from '../model/stop.js';
import type { TargetClient } from '../target/client.js';
import type { TargetNode } from '../target/node.js';
import type { Words } from '../transfer/feeds/feed.js';

/** An application that builds a script for each call has no use for its SHA1. */
const MAX_SCRIPTS = 1000;
const MAX_BYTES = 16 * 1024 * 1024;
const MAX_NAMED = 5;

export class SeenScripts {
  /** By SHA1. Undefined where only that was seen. */
  private readonly texts = new Map<string, Buffer | undefined>();
  private bytes = 0;

  /** Takes EVAL, EVALSHA and SCRIPT as a master replicates them. */
  add(name: string, [, first, second]: Words): void {
    if (first === undefined || this.texts.size >= MAX_SCRIPTS) return;
    if (name === 'EVALSHA') {
      const sha = first.toString('latin1').toLowerCase();
      return void this.texts.set(sha, this.texts.get(sha));
    }
    const text = name === 'EVAL' ? first : name === 'SCRIPT' && /^load$/i.test(String(first)) ? second : undefined;
    if (text === undefined || this.bytes + text.length > MAX_BYTES) return;
    const sha = createHash('sha1').update(text).digest('hex');
    if (this.texts.get(sha) !== undefined) return;
    // A copy, since the text is a view of the feed's input.
    this.texts.set(sha, Buffer.from(text));
    this.bytes += text.length;
  }

  /** Loads them on every master, and warns of those that one still lacks. */
  async loadOnto(target: TargetClient, report: Reporter): Promise<void> {
    const scripts = [...this.texts];
    if (scripts.length === 0) return;
    const load = async ({ control }: TargetNode): Promise<string[]> => {
      const loads = scripts.flatMap(([, text]) => (text ? control.call(['SCRIPT', 'LOAD', text]) : []));
      await allEnded(loads.map((each) => each.catch(unlessRefused)));
      const found = asList(
        await control.call(['SCRIPT', 'EXISTS', ...scripts.map(([sha]) => sha)]).catch(unlessRefused),
      );
      return scripts.flatMap(([sha], index) => (asNumber(found[index]) === 1 ? [] : sha));
    };
    const missing = [...new Set((await allEnded((await target.masters()).map(load))).flat())];
    if (missing.length < scripts.length)
      report.note(`the target has ${counted(scripts.length - missing.length, 'script')} that clients ran on Codis`);
    if (missing.length === 0) return;
    report.warn(
      `the target lacks ${counted(missing.length, 'script')} that clients ran, such as ${missing.slice(0, MAX_NAMED).join(', ')}; ` +
        'EVALSHA gets NOSCRIPT there until a client sends the text, or you load it with SCRIPT LOAD',
    );
  }
}

function unlessRefused(error: unknown): undefined {
  if (!isReplyError(error)) throw error;
}
