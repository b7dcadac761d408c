import js from '@eslint/js';
import { defineConfig } from 'eslint/config';
import typescript from 'typescript-eslint';

/** The folders of src/, lowest first. Each may import only from those before it. */
const LAYERS = [
  ...['model', 'clients', 'zk-store', 'keyspace', 'run', 'routing', 'deletion', 'transfer', 'migrate', 'replication'],
  ...[
    'product',
    'health',
    'plan',
    'edit',
    'dashboard',
    'inspect',
    'repair',
    'target',
    'sync',
    'cutover',
    'import-export',
    'backup',
    'keys',
    'serve',
    'terminal',
    'commands',
  ],
];

/** Stricter rules: commands do not talk to servers, and the engine knows nothing of Codis's metadata. */
const ONLY = {
  commands: ['model', ...LAYERS.slice(LAYERS.indexOf('replication'), -1)],
  terminal: ['model'],
  transfer: ['model', 'clients', 'deletion'],
};

const DELETING = 'DEL|UNLINK|GETDEL|HDEL|SREM|ZREM|FLUSHALL|FLUSHDB|SWAPDB|SLOTSDEL';
const REPLICATING = 'REPLICAOF|SLAVEOF';

/** Forbids the names of these commands as strings, and as calls in a Lua script. */
function forbidCommands(names, message) {
  const inScript = `/call\\(\\s*['"](${names})['"]/i`;
  return [
    `Literal[value=/^(${names})$/]`,
    `CallExpression > ArrayExpression > Literal:first-child[value=/^(${names})$/i]`,
    `Literal[value=${inScript}]`,
    `TemplateElement[value.raw=${inScript}]`,
  ].map((selector) => ({ selector, message }));
}

const DELETION = 'Keys are deleted only in src/deletion/, which asks the live cluster first.';
const noDeletion = forbidCommands(DELETING, DELETION);
const noReplication = forbidCommands(REPLICATING, 'A replica erases itself, so only one file makes one.');

/** A rule's options are replaced and never merged, so each set of files gets all of its restrictions at once. */
function restrictions(layer, files, commands) {
  const allowed = ONLY[layer] ?? LAYERS.slice(0, LAYERS.indexOf(layer));
  const forbidden = LAYERS.filter((other) => other !== layer && !allowed.includes(other));
  const patterns = [
    {
      regex: `^(\\.\\.\\x2f)+(${forbidden.join('|')})\\x2f`,
      message: `src/${layer} may import only: ${allowed.join(', ') || 'itself'}.`,
    },
    { regex: 'deletion\\x2fcommands', message: DELETION, allowTypeImports: true },
  ];
  const dynamicImports = patterns.map(({ regex, message }) => ({
    selector: `ImportExpression[source.value=/${regex}/]`,
    message,
  }));
  return {
    files: [files],
    rules: {
      'no-restricted-imports': ['error', { patterns }],
      'no-restricted-syntax': ['error', ...dynamicImports, ...commands],
    },
  };
}

export default defineConfig(
  { ignores: ['dist', 'build'] },
  js.configs.recommended,
  typescript.configs.recommended,
  { files: ['**/*.js'], rules: { 'no-undef': 'off' } },
  {
    files: ['bin/**/*.ts', 'src/**/*.ts', 'page/*.ts'],
    extends: [typescript.configs.recommendedTypeChecked],
    languageOptions: { parserOptions: { projectService: true, tsconfigRootDir: import.meta.dirname } },
    rules: {
      '@typescript-eslint/explicit-function-return-type': ['error', { allowExpressions: true }],
      '@typescript-eslint/switch-exhaustiveness-check': ['error', { considerDefaultExhaustiveForUnions: true }],
      'no-console': 'error',
    },
  },
  { files: ['test/**'], rules: { '@typescript-eslint/no-explicit-any': 'off' } },
  LAYERS.map((layer) => restrictions(layer, `src/${layer}/**`, [...noDeletion, ...noReplication])),
  restrictions('deletion', 'src/deletion/**', noReplication),
  restrictions('replication', 'src/replication/role.ts', noDeletion),
);
