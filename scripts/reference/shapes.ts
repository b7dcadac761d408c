/**
 * Reads types as the JSON that they become, with their doc comments.
 * A type that hides its fields is an error, unless the field is tagged `@opaque`: a format that is described elsewhere.
 * A field tagged `@unprinted` is left out.
 */
import ts from 'typescript';

export interface Field {
  readonly name: string;
  readonly isOptional: boolean;
  readonly doc: string;
  readonly values: readonly Value[];
}

/** An object. With several variants, it is one of them. */
export interface Shape {
  readonly name: string;
  readonly variants: readonly (readonly Field[])[];
}

/** A word such as `number`, a literal in backquotes, an array, an object whose names vary, or one with fields. */
export type Value = string | Readonly<{ of: 'array' | 'map'; values: readonly Value[] }> | Shape;

const { TypeFlags: Flags } = ts;
/** The fields that tell the variants of an object apart. */
const TAGS = ['kind', 'event'];

export class ShapeReader {
  /** By their content, so that a shape that occurs twice is one object. */
  private readonly shapes = new Map<string, Shape>();

  constructor(private readonly checker: ts.TypeChecker) {}

  /** The fields that any of the types has. One that some of them lack is optional. */
  mergedFields(types: readonly ts.Type[], where: string): Field[] {
    const objects = types.flatMap(membersOf).map((type) => this.checker.getPropertiesOfType(type));
    // Sorted, since the compiler's order can depend on what it happened to read first.
    const names = [...new Set(objects.flat().map(({ name }) => name))].sort();
    return names.flatMap((name) => {
      const symbols = objects.flat().filter((symbol) => symbol.name === name);
      const members = symbols.flatMap((symbol) => membersOf(this.checker.getTypeOfSymbol(symbol)));
      const present = members.filter(({ flags }) => !(flags & (Flags.Undefined | Flags.Never)));
      const tags = symbols.flatMap((symbol) => symbol.getJsDocTags().map((tag) => tag.name));
      if (present.length === 0 || tags.includes('unprinted')) return [];
      const isOptional = symbols.length < objects.length || present.length < members.length;
      const doc = [...new Set(symbols.map((symbol) => this.docOf(symbol)))].join(' ').trim();
      const values = tags.includes('opaque') ? ['object'] : this.valuesOf(present, `${where}.${name}`);
      return { name, isOptional, doc, values };
    });
  }

  valuesOf(types: readonly ts.Type[], where: string): Value[] {
    const members = [...new Set(types.flatMap(membersOf))].filter(
      ({ flags }) => !(flags & (Flags.Undefined | Flags.Never)),
    );
    if (members.length === 0) throw new Error(`${where} has no type`);
    const arrays = members.filter((type) => this.checker.isArrayLikeType(type) && !(type.flags & Flags.Any));
    const others = members.filter((type) => !arrays.includes(type));
    const objects = others.filter(({ flags }) => flags & (Flags.Object | Flags.Intersection));
    const words = wordsFor(others.filter((type) => !objects.includes(type)).map((type) => this.wordFor(type, where)));
    const items = arrays.flatMap((type) => type.getNumberIndexType() ?? []);
    return [
      ...(items.length > 0 ? [{ of: 'array', values: this.valuesOf(items, where.replace(/s$/, '')) } as const] : []),
      ...(objects.length > 0 ? [this.objectOf(objects, where)] : []),
      ...words,
    ];
  }

  private objectOf(types: readonly ts.Type[], where: string): Value {
    const entries = types.flatMap((type) => type.getStringIndexType() ?? type.getNumberIndexType() ?? []);
    if (entries.length > 0) return { of: 'map', values: this.valuesOf(entries, where) };
    if (types.some((type) => type.getCallSignatures().length > 0)) throw new Error(`${where} is not JSON`);
    const isTagged = types.length > 1 && types.every((type) => TAGS.some((tag) => type.getProperty(tag)));
    const groups = isTagged ? types.map((type) => [type]) : [types];
    const variants = groups.map((group) => this.mergedFields(group, where));
    if (variants.flat().length === 0) throw new Error(`${where} is an object whose type has no fields`);
    if (isTagged) for (const fields of variants) fields.sort((a, b) => +TAGS.includes(b.name) - +TAGS.includes(a.name));
    if (isTagged) variants.sort((a, b) => tagOf(a).localeCompare(tagOf(b), 'en'));
    const shape = { name: (types.length === 1 ? nameOf(types[0]) : undefined) ?? nameAfterField(where), variants };
    const content = JSON.stringify(variants);
    if (!this.shapes.has(content)) this.shapes.set(content, shape);
    return this.shapes.get(content) ?? shape;
  }

  private wordFor(type: ts.Type, where: string): string {
    if (type.isStringLiteral()) return `\`${type.value}\``;
    if (type.flags & (Flags.BooleanLiteral | Flags.NumberLiteral | Flags.Null))
      return `\`${this.checker.typeToString(type)}\``;
    if (type.flags & Flags.StringLike) return 'string';
    if (type.flags & (Flags.Number | Flags.BigInt)) return 'number';
    throw new Error(`${where} is ${this.checker.typeToString(type)}, so the reference cannot list its fields`);
  }

  /** `{ keys }` has no comment of its own if `keys` was taken from an object, so it gets the one that it had there. */
  private docOf(symbol: ts.Symbol): string {
    const own = ts.displayPartsToString(symbol.getDocumentationComment(this.checker)).replace(/\s+/g, ' ');
    const [declaration] = symbol.declarations ?? [];
    if (own !== '' || !declaration || !ts.isShorthandPropertyAssignment(declaration)) return own;
    const binding = this.checker.getShorthandAssignmentValueSymbol(declaration)?.valueDeclaration;
    if (!binding || !ts.isBindingElement(binding)) return '';
    const origin = this.checker
      .getTypeAtLocation(binding.parent)
      .getProperty((binding.propertyName ?? binding.name).getText());
    return origin ? this.docOf(origin) : '';
  }
}

function membersOf(type: ts.Type): readonly ts.Type[] {
  return type.isUnion() ? type.types : [type];
}

/** Not that of a type such as `Readonly<...>`, which says nothing of its content. */
function nameOf(type: ts.Type | undefined): string | undefined {
  const name = type?.aliasTypeArguments ? undefined : (type?.aliasSymbol ?? type?.getSymbol())?.name;
  return name?.startsWith('__') ? undefined : name;
}

function nameAfterField(where: string): string {
  return where.replace(/.*\./, '').replace(/^./, (first) => first.toUpperCase());
}

function tagOf([first]: readonly Field[]): string {
  return JSON.stringify(first?.values);
}

function wordsFor(all: readonly string[]): string[] {
  const isBoolean = all.includes('`true`') && all.includes('`false`');
  const words = all
    .filter((word) => word !== '`null`' && !(all.includes('string') && word.startsWith('`')))
    .map((word) => (isBoolean && /^`(true|false)`$/.test(word) ? 'boolean' : word));
  return [...new Set(words.sort()), ...(all.includes('`null`') ? ['`null`'] : [])];
}
