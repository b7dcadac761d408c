import { expect, test } from 'vitest';
import { isOriginalLine } from '../../src/commands/legacy/tokens.js';

test.each([
  '--dashboard=d:1',
  '-v --dashboard d:1 slots',
  'group --dashboard=d:1',
  '--proxy p:1 -a group',
  '--proxy=p:1 --auth=secret config',
  '--dashboard=d:1 --list-g',
  '--config-dump --product group --zookeeper z:1 -1',
  '--config-convert status',
])('%s is in the syntax of the original', (line) => expect(isOriginalLine(line.split(' '))).toBe(true));

test.each([
  'slots',
  '--help',
  '--zookeeper z:1 slots',
  '--dashboard=d:1 slots --json',
  '--dashboard=d:1 slots --from 0 --to 9',
  '--dashboard=d:1 slots --slots=0-9',
  '--dashboard=d:1 group list',
  '--dashboard=d:1 group --help',
  '--dashboard=d:1 status',
  '--dashboard d:1 rebalance',
  'slot-init --offline',
  '--bogus',
])('%s is not', (line) => expect(isOriginalLine(line.split(' '))).toBe(false));
