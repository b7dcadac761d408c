/** The page's files. A request only picks among those read here, so none can name a path. */
import { readdir, readFile } from 'node:fs/promises';
import { createRequire } from 'node:module';
import { basename, dirname, join } from 'node:path';
import { getMimeType } from 'hono/utils/mime';

export interface Asset {
  readonly body: Buffer;
  readonly type: string;
}

/** By file name. They are read once, so that an upgrade under a running process cannot mix two versions. */
export async function readAssets(): Promise<Map<string, Asset>> {
  const require = createRequire(import.meta.url);
  const folder = join(dirname(require.resolve('codis-admin/package.json')), 'dist/page');
  const own = (await readdir(folder)).map((name) => join(folder, name));
  const plotting = ['uPlot.iife.min.js', 'uPlot.min.css'].map((name) => require.resolve(`uplot/dist/${name}`));
  const assets = [...own, ...plotting].map(
    async (path) => [basename(path), { body: await readFile(path), type: getMimeType(path) ?? 'text/plain' }] as const,
  );
  return new Map(await Promise.all(assets));
}
