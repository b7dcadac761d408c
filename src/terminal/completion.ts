/**
 * Completion scripts. Each holds the whole command tree, so a key press never waits for Node to start. Each first
 * finds `node`, the command named so far, by walking the words and skipping options' values.
 */
import { shellWord } from '../model/shell.js';

/** What to offer as a value: file names, or these words. An empty list means that the value cannot be guessed. */
export type Values = 'files' | readonly string[];

export interface CompletableOption {
  /** The long one first. */
  readonly flags: readonly string[];
  readonly summary: string;
  /** Absent when it takes no value. */
  readonly values?: Values;
}

/** The root comes first in a list of these. A command also takes the options of those above it. */
export interface Completable {
  readonly path: string;
  readonly children: readonly { readonly name: string; readonly summary: string }[];
  readonly options: readonly CompletableOption[];
  readonly argument?: Values;
}

type Tree = readonly Completable[];

export const COMPLETION_SCRIPTS = { bash, zsh, fish };

function bash(tree: Tree): string {
  const offer = (values: Values): string => (values === 'files' ? 'files=1' : `offered=${shellWord(values.join(' '))}`);
  return `_codis_admin() {
  local node=codis-admin word previous= offered= files= current=\${COMP_WORDS[COMP_CWORD]}
  # Bash makes three words of --option=value.
  [[ $current == = ]] && current=
  for word in "\${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
    [[ $word == = ]] && continue
${descend(tree)}
  done
  case "$node $previous" in
${valueCases(tree, offer)}
    *)
      if [[ $current == -* ]]; then
${optionCases(tree, (options) => `offered+=${shellWord(options.map(({ flags }) => ` ${flags[0]}`).join(''))}`)}
      else
${wordCases(tree, ({ children, argument }) => offer(argument ?? children.map(({ name }) => name)))}
      fi ;;
  esac
  COMPREPLY=()
  if [[ -n $files ]]; then
    compopt -o default 2>/dev/null
  else
    COMPREPLY=($(compgen -W "$offered" -- "$current"))
  fi
}
complete -F _codis_admin codis-admin`;
}

function zsh(tree: Tree): string {
  const offer = (values: Values): string =>
    values === 'files' ? '_files' : `offered=(${values.map(shellWord).join(' ')})`;
  const described = (items: readonly { name?: string; summary: string }[]): string =>
    `offered+=(${items.map(({ name, summary }) => shellWord(`${name}:${summary}`)).join(' ')})`;
  return `#compdef codis-admin
_codis_admin() {
  local node=codis-admin word previous=
  local -a offered
  for word in "\${(@)words[2,CURRENT-1]}"; do
${descend(tree)}
  done
  if [[ $PREFIX == --*=* ]]; then
    previous=\${PREFIX%%=*}
    compset -P 1 '*='
  fi
  case "$node $previous" in
${valueCases(tree, offer)}
    *)
      if [[ $PREFIX == -* ]]; then
${optionCases(tree, (options) => described(options.map(({ flags, summary }) => ({ name: flags[0], summary }))))}
      else
${wordCases(tree, ({ children, argument }) => (argument ? offer(argument) : described(children)))}
      fi ;;
  esac
  (( $#offered == 0 )) || _describe codis-admin offered
}
# The file works both from $fpath and when it is sourced.
if [[ $funcstack[1] == _codis-admin ]]; then _codis_admin "$@"; else compdef _codis_admin codis-admin; fi`;
}

function fish(tree: Tree): string {
  const quoted = (text: string): string => `'${text.replace(/['\\]/g, '\\$&')}'`;
  const offer = (values: Values): string => (values === 'files' ? '-F' : `-f -a ${quoted(values.join(' '))}`);
  const valued = tree.flatMap(({ path, options }) =>
    options.flatMap(({ flags, values }) =>
      values ? flags.flatMap((flag) => [`${path} ${flag}`, `${path} * ${flag}`].map(quoted)) : [],
    ),
  );
  const rules = tree.flatMap(({ path, children, options, argument }) => {
    const at = (pattern: string): string => `complete -c codis-admin -n "__codis_admin_at ${quoted(pattern)}"`;
    return [
      ...children.map(({ name, summary }) => `${at(path)} -a ${name} -d ${quoted(summary)}`),
      ...(argument ? [`${at(path)} ${offer(argument)}`] : []),
      ...options.map(({ flags, summary, values }) => {
        const names = flags.map((flag) => flag.replace(/^--?/, (dashes) => (dashes === '-' ? '-s ' : '-l ')));
        return `${at(`${path}( .*)?`)} ${names.join(' ')}${values ? ` -r ${offer(values)}` : ''} -d ${quoted(summary)}`;
      }),
    ];
  });
  return `function __codis_admin_at
  set -l node codis-admin
  set -l previous
  for word in (commandline -opc)[2..]
    switch "$node $previous"
      case ${valued.join(' ')}
      case '*'
        contains -- "$node $word" ${tree.map(({ path }) => quoted(path)).join(' ')}; and set node "$node $word"
    end
    set previous $word
  end
  string match -qr -- "^$argv[1]\\$" $node
end
complete -c codis-admin -f
${rules.join('\n')}`;
}

/** The rest is syntax that bash and zsh share. */
function descend(tree: Tree): string {
  const valued = valuedOptions(tree).map(({ pattern }) => pattern);
  return `    case "$node $previous" in
      ${valued.join('|')}) ;;
      *) case "$node $word" in ${tree.map(({ path }) => shellWord(path)).join('|')}) node+=" $word" ;; esac ;;
    esac
    previous=$word`;
}

function valueCases(tree: Tree, offer: (values: Values) => string): string {
  return valuedOptions(tree)
    .map(({ pattern, values }) => `    ${pattern}) ${offer(values)} ;;`)
    .join('\n');
}

function optionCases(tree: Tree, offer: (options: readonly CompletableOption[]) => string): string {
  return tree
    .filter(({ options }) => options.length > 0)
    .map(({ path, options }) => `        [[ "$node " == '${path} '* ]] && ${offer(options)}`)
    .join('\n');
}

function wordCases(tree: Tree, offer: (command: Completable) => string): string {
  return tree
    .filter(({ children, argument }) => children.length > 0 || argument !== undefined)
    .map((command) => `        [[ $node == '${command.path}' ]] && ${offer(command)}`)
    .join('\n');
}

/** Each pattern matches `$node $previous` where the next word is the option's value. */
function valuedOptions(tree: Tree): { pattern: string; values: Values }[] {
  return tree.flatMap(({ path, options }) =>
    options.flatMap(({ flags, values }) =>
      values
        ? { pattern: flags.flatMap((flag) => [`'${path} ${flag}'`, `'${path} '*' ${flag}'`]).join('|'), values }
        : [],
    ),
  );
}
