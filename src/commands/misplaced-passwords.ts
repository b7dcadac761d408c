/** An error repeats names, paths and hosts that were typed, and a password may have been typed in place of one. */
import { CodisError } from '../model/errors.js';
import type { Io } from '../terminal/terminal.js';

const HIDDEN = '***';
const PASSWORD_FLAG = /^(--(\w+-)?auth|-a)$/;
const PASSWORD_VARIABLE = /^CODIS_(\w+_)?AUTH$/;
/** A password shorter than this would match inside any text. */
const DISTINCTIVE_LENGTH = 4;
/** `redis://USER:PASSWORD@`, `USER:PASSWORD@` and `password=PASSWORD`. */
const CREDENTIALS = [/^\w+:\/\/(.+)@/s, /^[^:]*:(.+)@/s, /\b(?:password|passwd|pwd|auth)=([^,;&]+)/i];

/** Hides what looks like a password in another value, and a password of this run that was also given as one. */
export function withoutMisplacedPasswords(error: unknown, { argv, env }: Pick<Io, 'argv' | 'env'>): unknown {
  if (!(error instanceof CodisError)) return error;
  const given = [
    ...Object.entries(env).filter(([name]) => name.startsWith('CODIS_')),
    ...argv.map((word, index) => /^(--[\w-]+)=(.*)/s.exec(word)?.slice(1) ?? [argv[index - 1], word]),
  ].map(([name = '', value = '']) => ({ value, isPassword: PASSWORD_FLAG.test(name) || PASSWORD_VARIABLE.test(name) }));
  const passwords = given
    .filter(({ isPassword }) => isPassword)
    .flatMap(({ value }) => [value, value.replace(/^[^:]*:/, '')]);
  const misplaced = given
    .filter(({ isPassword }) => !isPassword)
    .map(({ value }) =>
      passwords.includes(value) ? value : CREDENTIALS.map((form) => form.exec(value)?.[1]).find(Boolean),
    )
    .filter((password): password is string => password !== undefined && password.length >= DISTINCTIVE_LENGTH);
  const hide = (text: string): string => misplaced.reduce((rest, password) => rest.replaceAll(password, HIDDEN), text);
  if (hide(error.message) === error.message) return error;
  return new CodisError(error.kind, error.code, hide(error.message), { hint: error.hint && hide(error.hint) });
}
