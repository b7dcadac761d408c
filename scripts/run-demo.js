/** `npm run demo [-- --zookeeper]` */
import { installDebianPackages, installNpmPackages, run, tsc } from './prerequisites.js';

const args = process.argv.slice(2);
if (args.some((arg) => arg !== '--zookeeper')) {
  console.error('Usage: npm run demo [-- --zookeeper]');
  process.exit(2);
}

installDebianPackages(args.length > 0 ? ['redis-server', 'zookeeper'] : ['redis-server']);
installNpmPackages('--ignore-scripts');
tsc('--noCheck');
tsc('--noCheck', '--project', 'scripts');
run(process.execPath, ['build/scripts/demo.js', ...args]);
