import { readFileSync } from 'node:fs';
import { expect, test } from 'vitest';

function readJson(path: string): any {
  return JSON.parse(readFileSync(new URL(`../../${path}`, import.meta.url), 'utf8'));
}

// src/clients/resp.ts and src/zk-store/zookeeper-patches.ts use private parts of these, which any release may change.
test.for(['ioredis', 'node-zookeeper-client'])('%s is pinned to the exact version that is installed', (name) => {
  const { version } = readJson(`node_modules/${name}/package.json`);
  expect(readJson('package.json').dependencies[name]).toBe(version);
  expect(readJson('package-lock.json').packages[''].dependencies[name]).toBe(version);
});
