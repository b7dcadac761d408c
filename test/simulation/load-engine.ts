/** Loads the engine from its source, with some text replaced, so that a planted bug needs no hook in the product. */
import { readFileSync } from 'node:fs';
import { compileFunction } from 'node:vm';
import ts from 'typescript';
import type { runTransfer } from '../../src/transfer/engine.js';
import type { purge } from '../../src/transfer/purge.js';

export interface Engine {
  readonly runTransfer: typeof runTransfer;
  readonly purge: typeof purge;
}

export interface Edit {
  readonly file: string;
  readonly from: string;
  readonly to: string;
}

const FOLDER = new URL('../../src/transfer/', import.meta.url);
const compiled = new Map<string, string>();

/** Only the files of the engine's own folder are loaded afresh, so errors are of the class that the models know. */
export async function loadEngine({ file, from, to }: Edit): Promise<Engine> {
  const modules = new Map<string, object>();
  const load = async (name: string): Promise<object> => {
    const known = modules.get(name);
    if (known !== undefined) return known;
    let text = readFileSync(new URL(name, FOLDER), 'utf8');
    if (name === file) {
      if (text.split(from).length !== 2) throw new Error(`${file} must have this text once: ${from}`);
      text = text.replace(from, () => to);
    }
    const code = compile(text);
    const imports = new Map<string, object>();
    for (const [, path] of code.matchAll(/require\("(.+?)"\)/g)) {
      const outside = path.startsWith('../') ? new URL(path.replace(/js$/, 'ts'), FOLDER).pathname : path;
      const found: object = await (path.startsWith('./') ? load(path.slice(2).replace(/js$/, 'ts')) : import(outside));
      imports.set(path, { __esModule: true, ...found });
    }
    const exports = {};
    compileFunction(code, ['exports', 'require'], { filename: name })(exports, (path: string) => imports.get(path));
    modules.set(name, exports);
    return exports;
  };
  const engine = { ...(await load('engine.ts')), ...(await load('purge.ts')) } as Engine;
  if (!modules.has(file)) throw new Error(`${file} is no part of the engine`);
  return engine;
}

function compile(text: string): string {
  const compilerOptions = { module: ts.ModuleKind.CommonJS, target: ts.ScriptTarget.ES2022 };
  if (!compiled.has(text)) compiled.set(text, ts.transpileModule(text, { compilerOptions }).outputText);
  return compiled.get(text) as string;
}
