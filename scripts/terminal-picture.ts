/** Runs commands in a real terminal, and draws its screen. */
import { execFileSync } from 'node:child_process';
import { symlinkSync } from 'node:fs';
import { delimiter, join } from 'node:path';
import type { Browser } from 'playwright-core';
import { CLI_PATH, cleanEnv, onCleanup, tempDir } from '../test/support/index.js';

const COLUMNS = 104;
/** By SGR code: bold, dim, and the colours from red to cyan. */
const STYLES: Readonly<Record<string, string>> = {
  1: 'font-weight: bold',
  2: 'opacity: 0.6',
  31: 'color: #ff8078',
  32: 'color: #52c785',
  33: 'color: #e9b44c',
  34: 'color: #74a9ff',
  35: 'color: #d29bff',
  36: 'color: #56d4dd',
};

export class Tmux {
  private readonly folder = tempDir();

  constructor(env: Record<string, string>) {
    symlinkSync(CLI_PATH, join(this.folder, 'codis-admin'));
    const variables = { ...env, PATH: `${this.folder}${delimiter}${process.env.PATH}`, HISTFILE: '' };
    this.call(
      ['new-session', '-d', '-x', `${COLUMNS}`, '-y', '60', 'env', 'PS1=$ ', 'bash', '--norc'],
      cleanEnv(variables),
    );
    onCleanup(() => this.call(['kill-server']));
  }

  type(line: string): void {
    this.call(['send-keys', line, 'Enter']);
  }

  /** With its escape sequences for colour. */
  screen(): string {
    return this.call(['capture-pane', '-p', '-e']).trimEnd();
  }

  private call(args: readonly string[], env = process.env): string {
    const own = ['-u', '-f', '/dev/null', '-S', join(this.folder, 'socket')];
    return execFileSync('tmux', [...own, ...args], { env, encoding: 'utf8' });
  }
}

export async function drawScreen(browser: Browser, screen: string, path: string): Promise<void> {
  const page = await browser.newPage();
  const frame = `width: ${COLUMNS}ch; margin: 0; padding: 18px 20px; background: #14181f; color: #e7eaf0`;
  await page.setContent(`<pre style="${frame}; font: 14px/1.35 'DejaVu Sans Mono', monospace">${toHtml(screen)}</pre>`);
  await page.locator('pre').screenshot({ path });
}

function toHtml(screen: string): string {
  let codes: string[] = [];
  const spans = `0m${screen}`.split('\x1b[').map((piece) => {
    const end = piece.indexOf('m');
    for (const code of piece.slice(0, end).split(';')) {
      codes = code === '0' ? [] : code === '39' ? codes.filter((each) => each.length === 1) : [...codes, code];
    }
    const text = piece
      .slice(end + 1)
      .replaceAll('&', '&amp;')
      .replaceAll('<', '&lt;');
    return `<span style="${codes.map((code) => STYLES[code]).join(';')}">${text}</span>`;
  });
  return spans.join('');
}
