/** Reads the manual. Prettier formats it, so fences and headings have one spelling. */
import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { projectRoot } from '../support/index.js';

export interface CodeBlock {
  /** The nearest one above it. */
  readonly heading: string;
  readonly language: string;
  readonly code: string;
}

export interface Page {
  readonly headings: string[];
  readonly blocks: CodeBlock[];
  /** All but the code blocks. */
  readonly prose: string;
}

const FENCED = /^ *```(\w*)\n(.*?)^ *```$/gms;
const HEADING = /^#+ (.*)$/gm;

/** Relative to the project's root. */
export function listPages(): string[] {
  const docs = readdirSync(join(projectRoot, 'docs'), { recursive: true }).map((name) => `docs/${name}`);
  return [...readdirSync(projectRoot), ...docs].filter((path) => /^(README.*|CHANGELOG|docs\/.*)\.md$/.test(path));
}

export function readPage(path: string): Page {
  const text = readFileSync(join(projectRoot, path), 'utf8');
  const proseOf = (part: string) => part.replace(FENCED, '');
  const headingsOf = (part: string) => [...proseOf(part).matchAll(HEADING)].map((match) => match[1]!);
  const blocks = [...text.matchAll(FENCED)].map((match) => ({
    heading: headingsOf(text.slice(0, match.index)).at(-1) ?? '',
    language: match[1]!,
    code: match[2]!,
  }));
  return { headings: headingsOf(text), blocks, prose: proseOf(text) };
}
