/** The page of JSON fields, from the types of the commands' results. */
import { isDeepStrictEqual } from 'node:util';
import ts from 'typescript';
import { findResults, loadProgram } from './results.js';
import type { CommandResults } from './results.js';
import { ShapeReader } from './shapes.js';
import type { Field, Shape, Value } from './shapes.js';

interface Section {
  readonly title: string;
  readonly text: string;
  readonly variants: Shape['variants'];
  /** A shape whose fields it has too. */
  readonly base?: Shape;
}

const INTRO =
  'What each command prints with `--json`, beside [`ok` and `error`](../json.md). ' +
  'A field marked `?` is left out where it does not apply.';
const EDITS = 'Commands that edit';
/** A longer list of values is a list of codes, which have their own pages. */
const MOST_VALUES = 20;
/** A shape with fewer fields is quicker to read again than to look up. */
const FEWEST_SHARED_FIELDS = 4;
/** With this many, a command that has all the fields of a shape is not like it by chance. */
const FEWEST_INCLUDED_FIELDS = 6;

/** `paths` are the commands that run, in the order of the help. */
export function fieldsPage(root: string, paths: readonly string[]): string {
  const program = loadProgram(root);
  const checker = program.getTypeChecker();
  const reader = new ShapeReader(checker);
  const found = findResults(program);
  const commands = paths.map((path) => {
    const command = found.find((candidate) => candidate.path === path);
    if (!command?.results.length) throw new Error(`found no JSON result of ${path}`);
    return command;
  });
  const sections = [...commandSections(commands, checker, reader), eventSection(program, reader)];
  return `# JSON fields\n\n${INTRO}\n\n${render(withBases(sections))}`;
}

function commandSections(commands: CommandResults[], checker: ts.TypeChecker, reader: ShapeReader): Section[] {
  const isEdit = (result: ts.Node): boolean => result.getSourceFile().fileName.endsWith('/session.ts');
  const ownOf = ({ results, file }: CommandResults): ts.Node[] =>
    results.filter((result) => result.getSourceFile() === file);
  // An edit gives its further fields as a function of the outcome.
  const typesOf = (results: readonly ts.Node[]): ts.Type[] =>
    results
      .map((result) => checker.getTypeAtLocation(ts.isPropertyAssignment(result) ? result.initializer : result))
      .map((type) => type.getCallSignatures()[0]?.getReturnType() ?? type)
      .filter((type) => type.isUnion() || type.getProperties().length > 0);
  const docsOf = (results: readonly ts.Node[]): string[] =>
    results
      .flatMap((result) => ts.getJSDocCommentsAndTags(result))
      .map(({ comment }) => ts.getTextOfJSDocComment(comment) ?? '');

  const plain = commands.filter(({ results }) => results.every(isEdit));
  // Read first, since a shape without a name of its own takes that of the first field that has it.
  const editFields = reader.mergedFields(typesOf(plain[0]?.results ?? []), 'edit');
  const rest = commands.filter((command) => !plain.includes(command));
  const sections = rest.flatMap((command): Section[] => {
    const { results, path } = command;
    const alike = rest.filter(
      (other) => other.results.length === results.length && other.results.every((result) => results.includes(result)),
    );
    if (alike[0] !== command) return [];
    const borrowed = results.filter((result) => !isEdit(result) && !ownOf(command).includes(result));
    const lenders = rest.filter(
      (other) => ownOf(other).length > 0 && ownOf(other).every((result) => borrowed.includes(result)),
    );
    const own = results.filter((result) => !isEdit(result) && !lenders.some((other) => other.results.includes(result)));
    const others = [...(results.some(isEdit) ? [EDITS] : []), ...lenders.map((other) => other.path)];
    const links = others.map((title) => `[${title.toLowerCase()}](#${anchorOf(title)})`);
    const text = [
      ...new Set(docsOf(own)),
      ...(links.length > 0 ? [`See also the fields of ${links.join(', ')}.`] : []),
    ];
    const fields = reader.mergedFields(typesOf(own), path);
    if (fields.length === 0 && text.length === 0)
      throw new Error(`the result of ${path} has no fields, and no comment`);
    const title = alike.map((other) => other.path).join(', ');
    return [{ title, text: text.join(' '), variants: [fields] }];
  });
  const text = `These print nothing else: ${plain.map(({ path }) => `\`${path}\``).join(', ')}.`;
  return [{ title: EDITS, text, variants: [editFields] }, ...sections];
}

function eventSection(program: ts.Program, reader: ShapeReader): Section {
  const checker = program.getTypeChecker();
  const file = program.getSourceFiles().find(({ fileName }) => fileName.endsWith('/src/terminal/progress.ts'));
  const module = file && checker.getSymbolAtLocation(file);
  const symbol = module && checker.tryGetMemberInModuleExports('ProgressEvent', module);
  if (symbol === undefined) throw new Error('found no type ProgressEvent');
  const [shape] = reader.valuesOf([checker.getDeclaredTypeOfSymbol(symbol)], 'event') as [Shape];
  const text = ts.displayPartsToString(symbol.getDocumentationComment(checker));
  return { title: 'Progress events', text, variants: shape.variants };
}

/** Moves out of each section the fields of a shape that is spread into it. */
function withBases(sections: readonly Section[]): Section[] {
  const within = ({ variants }: Pick<Shape, 'variants'>): Shape[] =>
    shapesIn(variants.flat().flatMap(({ values }) => values)).flatMap((shape) => [shape, ...within(shape)]);
  const bases = sections.flatMap(within).filter(({ variants }) => variants.flat().length >= FEWEST_INCLUDED_FIELDS);
  const has = (fields: readonly Field[], field: Field): boolean =>
    fields.some((each) => isDeepStrictEqual(each, field));
  return sections.map((section) => {
    const fields = section.variants.flat();
    const base = bases.find(({ variants }) => variants.flat().every((field) => has(fields, field)));
    if (base === undefined || section.variants.length > 1) return section;
    return { ...section, base, variants: [fields.filter((field) => !has(base.variants.flat(), field))] };
  });
}

function render(sections: readonly Section[]): string {
  const titles = sharedShapes(sections);
  const list = (variants: Shape['variants'], indent: string): string[] =>
    variants.flatMap((fields) => {
      const [tag, ...others] = fields;
      if (variants.length === 1 || tag === undefined) return fields.flatMap((field) => item(field, indent));
      const head = `${indent}- With \`${tag.name}\` ${describe(tag.values)}. ${tag.doc}`;
      return [head, ...others.flatMap((field) => item(field, `${indent}  `))];
    });
  const item = ({ name, isOptional, values, doc }: Field, indent: string): string[] => [
    `${indent}- \`${name}${isOptional ? '?' : ''}\`: ${describe(values)}. ${doc}`,
    ...shapesIn(values).flatMap((shape) => (titles.has(shape) ? [] : list(shape.variants, `${indent}  `))),
  ];
  const describe = (values: readonly Value[]): string => {
    if (values.length > MOST_VALUES) return 'string';
    const words = values.map((value) => {
      if (typeof value === 'string') return value;
      if ('of' in value) return `${value.of} of ${describe(value.values)}`;
      const title = titles.get(value);
      return title === undefined ? 'object' : `[${title}](#${anchorOf(title)})`;
    });
    return words.length < 2 ? words.join() : `${words.slice(0, -1).join(', ')} or ${words.at(-1)}`;
  };
  const shared = [...titles].sort(([, a], [, b]) => a.localeCompare(b, 'en'));
  return [
    ...sections.flatMap(({ title, text, variants, base }) => [
      `## ${title}`,
      base ? `${text} It has the fields of ${describe([base])}.`.trim() : text,
      list(variants, '').join('\n'),
    ]),
    '## Objects',
    ...shared.flatMap(([{ variants }, title]) => [`### ${title}`, list(variants, '').join('\n')]),
  ].join('\n\n');
}

/** The titles of the shapes that occur more than once, and are shown once. */
function sharedShapes(sections: readonly Section[]): Map<Shape, string> {
  const [seen, titles] = [new Set<Shape>(), new Map<Shape, string>()];
  const visit = ({ variants }: Pick<Shape, 'variants'>): void => {
    for (const shape of variants.flat().flatMap(({ values }) => shapesIn(values))) {
      const isShared = shape.variants.flat().length >= FEWEST_SHARED_FIELDS;
      if (!seen.has(shape) || !isShared) visit(shape);
      else if (![...titles.values()].includes(shape.name)) titles.set(shape, shape.name);
      seen.add(shape);
    }
  };
  for (const { base } of sections) if (base) titles.set(base, base.name);
  sections.forEach(visit);
  return titles;
}

function shapesIn(values: readonly Value[]): Shape[] {
  return values.flatMap((value) => (typeof value === 'string' ? [] : 'of' in value ? shapesIn(value.values) : [value]));
}

function anchorOf(title: string): string {
  return title.toLowerCase().replaceAll(',', '').replaceAll(' ', '-');
}
