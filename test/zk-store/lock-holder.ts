import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { pathToFileURL } from 'node:url';
import type { CoordinatorSettings } from '../../src/model/settings.js';
import { onCleanup, projectRoot } from '../support/index.js';

const SCRIPT = `
  import { createInterface } from 'node:readline';
  import { openStore } from ${JSON.stringify(pathToFileURL(join(projectRoot, 'dist/src/zk-store/index.js')))};
  const store = openStore(...JSON.parse(process.argv[1]));
  let writer;
  for await (const line of createInterface(process.stdin)) {
    const [verb, product] = line.split(' ');
    const actions = {
      lock: async () => Boolean((writer = await store.tryLock(product))),
      confirm: () => writer.confirmLock().then(() => true),
      list: () => store.listProducts().then(() => true),
    };
    console.log(await actions[verb]().catch((error) => error.code));
  }
  await store.close();`;

/** The built store in a process of its own, to kill or freeze. `ask` gives `true`, `false` or an error's code. */
export function startLockHolder(coordinator: CoordinatorSettings, timeoutMs = 30_000) {
  const args = ['--input-type=module', '-e', SCRIPT, JSON.stringify([coordinator, timeoutMs])];
  const child = spawn(process.execPath, args, { stdio: ['pipe', 'pipe', 'inherit'] });
  const exited = once(child, 'exit');
  const lines = createInterface(child.stdout)[Symbol.asyncIterator]();
  const kill = () => (child.kill('SIGKILL'), exited);
  onCleanup(kill);
  return {
    child,
    kill,
    finish: async () => (child.stdin.end(), (await exited)[0]),
    async ask(line: string): Promise<string> {
      child.stdin.write(`${line}\n`);
      return (await lines.next()).value;
    },
  };
}
