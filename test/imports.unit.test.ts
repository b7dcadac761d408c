import { readdirSync, readFileSync } from 'node:fs';
import { dirname, join, relative } from 'node:path';
import ts from 'typescript';
import { expect, test } from 'vitest';

const SOURCE = join(import.meta.dirname, '../src');

/** Type imports and `import()` count too. */
function importsOf(file: string): string[] {
  const { importedFiles } = ts.preProcessFile(readFileSync(join(SOURCE, file), 'utf8'), true, true);
  return importedFiles
    .filter(({ fileName }) => fileName.startsWith('.'))
    .map(({ fileName }) => relative(SOURCE, join(SOURCE, dirname(file), fileName)).replace(/\.js$/, '.ts'));
}

function findCycles(graph: Map<string, string[]>): string[] {
  const [visited, cycles] = [new Set<string>(), [] as string[]];
  const visit = (file: string, path: string[]) => {
    if (path.includes(file)) cycles.push([...path.slice(path.indexOf(file)), file].join(' > '));
    if (visited.has(file)) return;
    visited.add(file);
    for (const next of graph.get(file) ?? []) visit(next, [...path, file]);
  };
  for (const file of graph.keys()) visit(file, []);
  return cycles;
}

test('no source file is in an import cycle', () => {
  const files = readdirSync(SOURCE, { recursive: true, encoding: 'utf8' }).filter((file) => file.endsWith('.ts'));
  const graph = new Map(files.map((file) => [file, importsOf(file)]));
  expect(findCycles(graph)).toEqual([]);

  graph.set('model/errors.ts', ['transfer/engine.ts']);
  expect(findCycles(graph)).not.toEqual([]);
});
