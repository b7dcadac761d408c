/** `npm run demo [-- --serve | --cutover] [--zookeeper]` */
import { build, installDebianPackages, installNpmPackages, tsc } from './prerequisites.js';

const DEMOS = new Map([
  [undefined, 'demo'],
  ['--serve', 'demo-serve'],
  ['--cutover', 'demo-cutover'],
]);

const args = process.argv.slice(2);
const [choice, ...others] = args.filter((arg) => arg !== '--zookeeper');
if (!DEMOS.has(choice) || others.length > 0) {
  console.error('Usage: npm run demo [-- --serve | --cutover] [--zookeeper]');
  process.exit(2);
}

installDebianPackages(args.includes('--zookeeper') ? ['redis-server', 'zookeeper'] : ['redis-server']);
installNpmPackages('--ignore-scripts');
build();
tsc('--noCheck', '--project', 'scripts');
// In this process, so that a signal to npm reaches the demo.
await import(`../build/scripts/${DEMOS.get(choice)}.js`);
