/** The linter is what keeps deletion in one folder and imports going one way. */
import { ESLint } from 'eslint';
import typescript from 'typescript-eslint';
import { expect, test } from 'vitest';
import { projectRoot } from './support/index.js';

const eslint = new ESLint({ cwd: projectRoot, overrideConfig: typescript.configs.disableTypeChecked as any });

async function restrictionsBroken(filePath: string, code: string): Promise<string[]> {
  const [{ messages, fatalErrorCount }] = await eslint.lintText(code, { filePath });
  expect(fatalErrorCount).toBe(0);
  return messages.filter(({ ruleId }) => ruleId?.startsWith('no-restricted')).map(({ message }) => message);
}

test.for([
  ["server.call(['UNLINK', key]);", 'src/deletion/new.ts'],
  ["server.call(['del', key]);", 'src/deletion/new.ts'],
  ["const script = `redis.call('HDEL', KEYS[1], ${field})`;", 'src/deletion/new.ts'],
  ["server.call(['REPLICAOF', host, port]);", 'src/replication/role.ts'],
  ["import { removeKeys } from '../deletion/commands.js';", undefined],
  ["import { editCluster } from '../edit/edit.js';", 'src/commands/new.ts'],
  ["await import('../edit/edit.js');", 'src/serve/new.ts'],
])('a mover may not say %s', async ([code, allowedIn]) => {
  expect(await restrictionsBroken('src/migrate/new.ts', code!)).not.toEqual([]);
  if (allowedIn !== undefined) expect(await restrictionsBroken(allowedIn, code!)).toEqual([]);
});
