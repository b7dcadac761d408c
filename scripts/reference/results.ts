/** Finds in the source what each command prints with `--json`: every `json` property that its handler can reach. */
import { basename, join } from 'node:path';
import ts from 'typescript';

export interface CommandResults {
  /** Such as `group add`. */
  readonly path: string;
  /** The file that defines it. */
  readonly file: ts.SourceFile;
  readonly results: readonly ts.Node[];
}

export function loadProgram(root: string): ts.Program {
  const path = join(root, 'tsconfig.json');
  const { config } = ts.readConfigFile(path, (name) => ts.sys.readFile(name)) as { config: unknown };
  const { fileNames, options } = ts.parseJsonConfigFileContent(config, ts.sys, root);
  return ts.createProgram(fileNames, options);
}

export function findResults(program: ts.Program): CommandResults[] {
  const checker = program.getTypeChecker();
  const files = program.getSourceFiles().filter(({ fileName }) => /\/src\/commands\/[\w-]+\.ts$/.test(fileName));
  const calls = files.flatMap(descendants).filter(ts.isCallExpression);

  function functionsOf(expression: ts.Node): ts.Node[] {
    const declarations = checker
      .getTypeAtLocation(expression)
      .getCallSignatures()
      .flatMap(({ declaration }) => declaration ?? []);
    return declarations.filter((declaration) => files.includes(declaration.getSourceFile()));
  }

  /** Follows a command back through its method calls, wrappers, variables and parameters to the file's `define`. */
  function pathOf(node: ts.Node | undefined): string {
    if (node && ts.isCallExpression(node)) {
      const { expression: callee, arguments: args } = node;
      if (!ts.isPropertyAccessExpression(callee)) return pathOf(args[0]);
      const parent = pathOf(callee.expression);
      return callee.name.text === 'command' ? `${parent} ${(args[0] as ts.StringLiteral).text}` : parent;
    }
    const declaration = node && checker.getSymbolAtLocation(node)?.valueDeclaration;
    if (declaration && ts.isVariableDeclaration(declaration)) return pathOf(declaration.initializer);
    if (!declaration || !ts.isParameter(declaration)) throw new Error(`which command is ${node?.getText()}?`);
    const { parent: owner } = declaration;
    const caller = calls.find((call) => ts.isIdentifier(call.expression) && functionsOf(call.expression)[0] === owner);
    if (caller === undefined) return basename(owner.getSourceFile().fileName, '.ts');
    return pathOf(caller.arguments[owner.parameters.indexOf(declaration)]);
  }

  function resultsOf(handler: ts.Node): ts.Node[] {
    const reached = new Set(functionsOf(handler));
    // A set's iterator also visits what is added meanwhile.
    for (const body of reached) {
      for (const call of descendants(body).filter(ts.isCallExpression)) {
        for (const next of [call.expression, ...call.arguments].flatMap(functionsOf)) reached.add(next);
      }
    }
    const literals = [...new Set([...reached].flatMap(descendants))].filter(ts.isObjectLiteralExpression);
    return literals.flatMap(({ properties }) => properties.filter(({ name }) => name?.getText() === 'json'));
  }

  return calls.flatMap(({ expression: callee, arguments: [handler] }) => {
    if (!handler || !ts.isPropertyAccessExpression(callee) || callee.name.text !== 'handle') return [];
    return { path: pathOf(callee.expression), file: callee.getSourceFile(), results: resultsOf(handler) };
  });
}

function descendants(root: ts.Node): ts.Node[] {
  const nodes: ts.Node[] = [];
  const visit = (node: ts.Node): void => {
    nodes.push(node);
    ts.forEachChild(node, visit);
  };
  visit(root);
  return nodes;
}
