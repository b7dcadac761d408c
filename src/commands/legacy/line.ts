/** One line in the original's syntax, and the forms that it can have. */
import { usage } from '../../model/errors.js';
import { parseDuration } from '../../model/quantities.js';
import { describeValue } from '../../model/user-input.js';
import type { Terminal } from '../../terminal/terminal.js';
import { takesValue } from './tokens.js';
import type { Tokens } from './tokens.js';

/** The same timeout as the original codis-admin has. */
const DEFAULT_TIMEOUT = '1m';
const ALWAYS_ALLOWED = ['v', 'timeout'];

/** One usage line. Options go by their long names, and `a|b` means exactly one of them. */
export interface Form {
  readonly needs: string;
  readonly allows?: string;
  /** The words of which one may follow. */
  readonly parts?: readonly string[];
  run(line: Line): Promise<unknown>;
}

export class Line {
  readonly part: string | undefined;
  private readonly options = new Map<string, string | undefined>();

  constructor(
    { options, positionals }: Tokens,
    readonly terminal: Terminal,
  ) {
    this.part = positionals[0];
    for (const { name, value } of options) {
      if (this.options.has(name)) throw usage('usage', `${withDashes(name)} is given twice`);
      if (takesValue(name) ? !value && !(name === 'auth' && value === '') : value !== undefined) {
        throw usage('usage', `${withDashes(name)} ${takesValue(name) ? 'needs a value' : 'takes no value'}`);
      }
      this.options.set(name, value);
    }
  }

  get timeoutMs(): number {
    return parseDuration(this.optional('timeout') ?? DEFAULT_TIMEOUT);
  }

  has(name: string): boolean {
    return this.options.has(name);
  }

  optional(name: string): string | undefined {
    return this.options.get(name);
  }

  text(name: string): string {
    const value = this.optional(name);
    if (value === undefined) throw usage('usage', `--${name} is needed`);
    return value;
  }

  /** Any sign and size: whether it is a slot or a group is for the dashboard to say. */
  integer(name: string): number {
    const text = this.text(name);
    if (/^[+-]?\d+$/.test(text) && Number.isSafeInteger(Number(text))) return Number(text);
    throw usage('bad-number', `--${name} must be a whole number, not ${describeValue(text)}`);
  }

  /** The form that the line fits; else an error about the one that it comes nearest to. */
  choose(forms: readonly Form[]): Form {
    const fitting = forms.find((form) => this.mismatch(form) === undefined);
    if (fitting !== undefined) return fitting;
    const shared = (form: Form): number => form.needs.split(/[ |]/).filter((name) => this.has(name)).length;
    const nearest = forms.reduce((best, form) => (shared(form) > shared(best) ? form : best));
    throw usage('usage', this.mismatch(nearest) ?? '');
  }

  private mismatch({ needs, allows = '', parts = [] }: Form): string | undefined {
    const known = [...ALWAYS_ALLOWED, ...`${needs} ${allows}`.split(/[ |]/)];
    const unexpected = [...this.options.keys()].find((name) => !known.includes(name));
    if (unexpected !== undefined) return `${withDashes(unexpected)} does not go with the rest of this line`;
    if (this.part !== undefined && !parts.includes(this.part)) return `"${this.part}" does not go with these options`;
    for (const choice of needs.split(' ').map((each) => each.split('|'))) {
      const given = choice.filter((name) => this.has(name));
      if (given.length === 0) return `${choice.map(withDashes).join(' or ')} is needed`;
      if (given.length > 1) return `${given.map(withDashes).join(' and ')} do not go together`;
    }
    return undefined;
  }
}

function withDashes(name: string): string {
  return name.length === 1 ? `-${name}` : `--${name}`;
}
