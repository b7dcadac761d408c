/** `npm run pictures` */
import { build, installDebianPackages, installNpmPackages, run, tsc } from './prerequisites.js';

installDebianPackages(['redis-server', 'chromium', 'tmux']);
installNpmPackages('--ignore-scripts');
build();
tsc('--noCheck', '--project', 'scripts');
run(process.execPath, ['build/scripts/pictures.js']);
