/** What the demos that end by themselves have in common. */
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import chalk from 'chalk';
import { CLI_PATH, cleanEnv, stopAll } from '../test/support/index.js';

export function explain(text: string): void {
  console.log(chalk.dim(`\n# ${text}`));
}

export function showCommand(line: string): void {
  console.log(chalk.bold(`$ ${line}`));
}

export async function showAndRun(variables: Record<string, string>, line: string): Promise<void> {
  showCommand(`codis-admin ${line}`);
  const env = cleanEnv({ ...variables, NO_COLOR: process.env.NO_COLOR });
  const child = spawn(process.execPath, [CLI_PATH, ...line.split(' ')], { env, stdio: 'inherit' });
  const [code] = await once(child, 'close');
  if (code !== 0) throw new Error(`"codis-admin ${line}" exited with ${code}`);
}

export async function runDemo(demo: () => Promise<void>): Promise<void> {
  try {
    await demo();
  } catch (error) {
    console.error(`The demo failed: ${(error as Error).message}`);
    process.exitCode = 1;
  } finally {
    explain('Stop the servers and delete their files.');
    await stopAll();
  }
}
