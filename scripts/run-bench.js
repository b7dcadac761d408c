/** `npm run bench [-- --runs N] [ROW...]` */
import { installDebianPackages, installNpmPackages, run, tsc } from './prerequisites.js';

installDebianPackages(['redis-server', 'zookeeper']);
installNpmPackages('--ignore-scripts');
tsc('--noCheck');
tsc('--noCheck', '--project', 'bench');
run(process.execPath, ['build/bench/main.js', ...process.argv.slice(2)]);
