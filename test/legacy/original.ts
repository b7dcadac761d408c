/** Runs Codis's own codis-admin. */
import { execFile } from 'node:child_process';
import { codisCommand } from '../support/index.js';

export function runOriginal(args: readonly string[]): Promise<{ code: number | null; stdout: string }> {
  return new Promise((resolve) => {
    const child = execFile(codisCommand('codis-admin')[0]!, args, { maxBuffer: 2 ** 26 }, (_, stdout) =>
      resolve({ code: child.exitCode, stdout }),
    );
  });
}
