import { printable } from '../terminal/printable.js';
import type { Result } from '../terminal/terminal.js';
import type { CliCommand } from './command.js';
import type { Session } from './session.js';

export function define(product: CliCommand): void {
  product.description('A product is one Codis cluster: its slots, groups and proxies.').example('product list');
  product
    .command('create')
    .description('Create a product with 1024 unassigned slots.')
    .argument('<name>', "the product's name")
    .example('product create orders')
    .handle(create);
  product.command('list').description('List the products in the coordinator.').example('product list').handle(list);
  product
    .command('remove')
    .description("Delete a product's metadata. Its servers and their keys are not touched.")
    .argument('<name>', "the product's name")
    .option('--force', 'even if it has proxies, or servers with keys')
    .example('product remove orders --yes')
    .handle(remove);
}

async function create(session: Session, _options: object, product: string): Promise<Result> {
  await session.cluster(product);
  return session.edit({
    allowMissing: true,
    unchanged: `product ${product} exists`,
    plan: (_topology, exists) => (exists ? [] : [{ kind: 'create-product', product }]),
  });
}

async function list(session: Session): Promise<Result> {
  const cluster = await session.cluster();
  const products = cluster.store ? await cluster.store.listProducts() : [(await cluster.backend()).product];
  return { json: { products }, text: () => products.map(printable).join('\n') };
}

async function remove(session: Session, { force = false }: { force?: boolean }, product: string): Promise<Result> {
  await session.cluster(product);
  return session.edit({
    ask: true,
    allowMissing: true,
    allowCorrupt: force,
    unchanged: `product ${product} does not exist`,
    plan: (_topology, exists) => (exists ? [{ kind: 'remove-product', product, force }] : []),
  });
}
