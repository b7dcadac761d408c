import js from '@eslint/js';
import { defineConfig } from 'eslint/config';
import typescript from 'typescript-eslint';

/** Each layer, with the layers that it may import. */
const LAYERS = {
  commands: ['terminal', 'serve', 'cutover', 'cluster', 'plan', 'diagnose', 'formats', 'model'],
  terminal: ['model'],
  serve: ['cluster', 'live', 'zk-store', 'remote', 'diagnose', 'formats', 'model'],
  cutover: ['cluster', 'copy', 'live', 'zk-store', 'remote', 'model'],
  cluster: ['migrate', 'copy', 'live', 'zk-store', 'remote', 'plan', 'diagnose', 'formats', 'model'],
  migrate: ['copy', 'live', 'zk-store', 'remote', 'model'],
  copy: ['live', 'remote', 'model'],
  live: ['zk-store', 'remote', 'model'],
  'zk-store': ['remote', 'model'],
  remote: ['model'],
  plan: ['formats', 'model'],
  diagnose: ['model'],
  formats: ['model'],
  model: [],
};

const oneWayImports = Object.entries(LAYERS).map(([layer, allowed]) => {
  const forbidden = Object.keys(LAYERS).filter((other) => other !== layer && !allowed.includes(other));
  const regex = `^(\\.\\.\\x2f)+(${forbidden.join('|')})\\x2f`;
  const message = `src/${layer} may import only: ${allowed.join(', ') || 'itself'}.`;
  return {
    files: [`src/${layer}/**`],
    rules: {
      'no-restricted-imports': ['error', { patterns: [{ regex, message }] }],
      'no-restricted-syntax': ['error', { selector: `ImportExpression[source.value=/${regex}/]`, message }],
    },
  };
});

export default defineConfig(
  { ignores: ['dist', 'build'] },
  js.configs.recommended,
  typescript.configs.recommended,
  { files: ['**/*.js'], rules: { 'no-undef': 'off' } },
  {
    files: ['bin/**/*.ts', 'src/**/*.ts'],
    extends: [typescript.configs.recommendedTypeChecked],
    languageOptions: { parserOptions: { projectService: true, tsconfigRootDir: import.meta.dirname } },
    rules: {
      '@typescript-eslint/explicit-function-return-type': ['error', { allowExpressions: true }],
      '@typescript-eslint/switch-exhaustiveness-check': ['error', { considerDefaultExhaustiveForUnions: true }],
      'no-console': 'error',
    },
  },
  { files: ['test/**'], rules: { '@typescript-eslint/no-explicit-any': 'off' } },
  oneWayImports,
);
