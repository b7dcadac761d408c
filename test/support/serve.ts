/** `codis-admin serve`, and a browser for its page. */
import { once } from 'node:events';
import { writeFileSync } from 'node:fs';
import { type IncomingHttpHeaders, type RequestOptions, request } from 'node:http';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import type { Browser } from 'playwright-core';
import { parseAddress } from '../../src/model/address.js';
import { onCleanup, tempDir } from './cleanup.js';
import type { CliArgs, CliProcess } from './cli.js';
import type { Cluster } from './cluster.js';
import { HOST } from './ports.js';
import { findOnPath } from './programs.js';
import { parseIfJson } from './wire.js';

export interface ServeReply {
  readonly status: number;
  readonly headers: IncomingHttpHeaders;
  readonly text: string;
  readonly json: any;
}

export interface Serve extends CliProcess {
  readonly address: string;
  readonly url: string;
  ask(path: string, options?: RequestOptions, sent?: string): Promise<ServeReply>;
}

/** Resolves once it listens, on a port of the system's choice unless `args` name one. */
export async function startServe(cluster: Pick<Cluster, 'spawn'>, ...args: CliArgs): Promise<Serve> {
  const child = cluster.spawn('serve', '--listen', `${HOST}:0`, ...args);
  const [url, address = ''] = await child.waitForStdout(/https?:\/\/([^/]+)\//);
  async function ask(path: string, options: RequestOptions = {}, sent?: string): Promise<ServeReply> {
    const [reply] = await once(
      request({ ...parseAddress(address), path, agent: false, ...options }).end(sent),
      'response',
    );
    const body = await text(reply);
    return { status: reply.statusCode, headers: reply.headers, text: body, json: parseIfJson(body) };
  }
  return { ...child, address, url, ask };
}

/** A file for `--token-file`. */
export function tokenFile(content: string | Buffer): string {
  const path = join(tempDir(), 'page.token');
  writeFileSync(path, content, { mode: 0o600 });
  return path;
}

export const chromiumPath = findOnPath('chromium');

export async function startBrowser(): Promise<Browser> {
  const { chromium } = await import('playwright-core');
  const browser = await chromium.launch({ executablePath: chromiumPath });
  onCleanup(() => browser.close());
  return browser;
}
