import fc from 'fast-check';
import { describe, expect, test } from 'vitest';
import { describeChange } from '../../src/model/change.js';
import { withMaster } from '../../src/model/change.js';
import { emptyTopology, type Topology } from '../../src/model/topology.js';
import { parseClusterFile } from '../../src/plan/formats/cluster-file.js';
import { exportCluster, formatClusterFile } from '../../src/plan/formats/cluster-file.js';
import { countSlots, layoutOf } from '../../src/plan/layout.js';
import { planDrain } from '../../src/plan/slot-requests.js';
import { addServer, carryOut, differenceOf, group, topologyOf } from './topologies.js';

const two = topologyOf({ 1: '0-511', 2: '512-1023' });
const linesOf = async (topology: Topology, toml: string, prune = false) =>
  (await differenceOf(topology, toml, prune)).changes.flatMap(describeChange);

describe('reading', () => {
  test.each([
    ['product = "a\n', 'c.toml is not valid TOML: line 1'],
    ['# nothing\n', 'c.toml: the file is empty'],
    ['product_name = "a"', 'a Codis config'],
    ['product = "a"\nproxys = []', 'c.toml:2: unknown key "proxys"'],
    ['product = "a"\n[[groups]]\nid = 1', 'c.toml:2: unknown key "groups"'],
    ['[group]\nid = 1', 'c.toml:1: group: start each group with [[group]]'],
    [group(1) + group(2, 'wieght = 2'), 'c.toml:8: group 2: unknown key "wieght"'],
    [group(1) + group(2, '', ['R1:1']), 'c.toml:7: group 2: servers: R1:1 is listed twice, first in group 1'],
    [group(1) + group(1, '', ['r2:1']), 'c.toml:6: group 1: another [[group]] has this id'],
    [group(1, 'slots = "0-511"') + group(2, 'slots = "511-1023"'), ':8: group 2: its slots overlap those of group 1'],
    [group(1, 'weight = 0') + group(2, 'weight = 0'), 'every weight is 0'],
    [group(1, 'weight = -1'), 'c.toml:4: group 1: weight: a weight is'],
    [group(1, 'weight = nan'), 'a weight is'],
    [group(1, 'weight = "2"'), 'without quotes'],
    [group(1, 'slots = "0-1024"'), 'slots: "1024" is not a slot'],
    [group(1, 'weight = 1\nslots = "0"'), 'both weight and slots'],
    [group(1, 'weight = 1', []), 'needs a server'],
    [group(1, '', ['r1']), 'c.toml:3: group 1: servers: the value given is not an address: it has no port'],
    [group(0), 'a group id must be'],
    ['[[group]]\nservers = []', 'c.toml:1: [[group]] number 1: id is missing'],
    ['[[group]]\nid = 1', 'c.toml:1: group 1: servers is missing'],
  ])('%j is a usage error that says where', async (toml, message) => {
    await expect(parseClusterFile(toml, 'c.toml')).rejects.toMatchObject({
      kind: 'usage',
      message: expect.stringContaining(message),
    });
  });

  test('CRLF, spacing and the order of groups make no difference', async () => {
    const odd = (group(2, 'slots=" 0 - 9 , 12"', [' r2:1 ']) + group(1)).replaceAll('\n', ' \r\n');
    const clean = group(1) + group(2, 'slots = "0-9,12"');
    expect(await parseClusterFile(odd, 'a')).toEqual(await parseClusterFile(clean, 'b'));
  });
});

describe('the difference', () => {
  test('adds, then drains, then removes, with the master last', async () => {
    const before = carryOut(two, [addServer(2, 'r2b:1')]);
    expect(await linesOf(before, `sentinels = ["s:1"]\n${group(1)}${group(3)}`, true)).toEqual([
      'add group 3',
      'add server r3:1 to group 3',
      'mark group 2 as drained',
      'move 512 slots (512-1023) from group 2 to group 3',
      'add sentinel s:1',
      'remove server r2b:1 from group 2',
      'remove server r2:1 from group 2',
      'remove group 2',
    ]);
  });

  test('without --prune, what the file omits keeps its slots and is named', async () => {
    const before = carryOut(two, [addServer(1, 'r1b:1'), { kind: 'add-sentinel', address: 's:1' }]);
    expect(await differenceOf(before, `sentinels = []\n${group(1)}`)).toEqual({
      changes: [],
      warnings: ['not in the file, and kept without --prune: group 2, server r1b:1, sentinel s:1'],
    });
    expect(await linesOf(before, group(1, '', ['r1:1', 'r1b:1']) + group(2), true)).toEqual([]);
  });

  test('weights share the slots that no group names', async () => {
    const { changes } = await differenceOf(two, group(1, 'slots = "1000-1023"') + group(2) + group(3, 'weight = 3'));
    expect(Object.fromEntries(countSlots(layoutOf(carryOut(two, changes))))).toEqual({ 1: 24, 2: 250, 3: 750 });
  });

  test('a served slot must have somewhere to go', async () => {
    const toml = group(1, 'slots = "0-499"') + group(2, 'slots = "512-1023"');
    await expect(differenceOf(two, toml)).rejects.toThrow('the file leaves no group for 12 slots (500-511)');
  });

  test('neither order nor --prune undoes a failover', async () => {
    const failedOver = withMaster(carryOut(two, [addServer(1, 'r1b:1')]), 1, 'r1b:1');
    expect(await linesOf(failedOver, group(1, '', ['r1:1', 'r1b:1']) + group(2), true)).toEqual([]);
    await expect(differenceOf(failedOver, group(1) + group(2), true)).rejects.toMatchObject({
      code: 'master-unlisted',
      hint: expect.stringContaining('server promote r1:1'),
    });
  });

  test('a server is not taken from one group for another', async () => {
    const swapped = group(1, '', ['r2:1']) + group(2, '', ['r1:1']);
    await expect(differenceOf(two, swapped, true)).rejects.toMatchObject({ kind: 'refused', code: 'server-in-use' });
  });

  test('a drained group is refilled only when the file gives it a weight', async () => {
    const drained = carryOut(two, planDrain(two, [2]));
    const difference = await differenceOf(drained, group(1) + group(2));
    expect(difference).toEqual({ changes: [], warnings: [expect.stringContaining('group 2 was drained')] });
    expect(await linesOf(drained, group(1) + group(2, 'weight = 1'))).toContain('mark group 2 as no longer drained');
  });

  test('after any run of files, a second plan is empty, and so is a plan of the export', async () => {
    const share = (id: number) =>
      fc.constantFrom('', 'weight = 0', 'weight = 2.5', 'slots = ""', `slots = "${id}0-${id}9"`);
    const entries = [1, 2, 3, 4].map((id) =>
      fc.option(
        share(id).map((more) => group(id, more)),
        { nil: '' },
      ),
    );
    const steps = fc.array(fc.tuple(fc.tuple(...entries), fc.boolean()), { minLength: 1, maxLength: 3 });
    const property = fc.asyncProperty(steps, async (files) => {
      let topology = emptyTopology('orders');
      for (const [groups, prune] of files) {
        const toml = groups.join('') + group(5, 'weight = 1');
        topology = carryOut(topology, (await differenceOf(topology, toml, prune)).changes);
        expect(layoutOf(topology)).not.toContain(0);
        expect(await linesOf(topology, toml, prune)).toEqual([]);
        expect(await linesOf(topology, await formatClusterFile(exportCluster(topology, false)), true)).toEqual([]);
      }
    });
    await fc.assert(property, { seed: 7, numRuns: 40 });
  });
});

describe('export', () => {
  test.each<[string, Topology]>([
    ['an even cluster', two],
    ['no groups', emptyTopology('orders')],
    ['unassigned slots', topologyOf({ 1: '0-9', 2: '' })],
    ['a group with no server', carryOut(two, [{ kind: 'add-group', group: 3 }])],
    ['only drained groups', carryOut(topologyOf({ 1: '' }), [{ kind: 'set-drained', group: 1, drained: true }])],
  ])('of %s plans nothing, and with its slots pinned rebuilds the layout', async (_, topology) => {
    expect(await linesOf(topology, await formatClusterFile(exportCluster(topology, false)), true)).toEqual([]);
    const pinned = await formatClusterFile(exportCluster(topology, true));
    const rebuilt = carryOut(emptyTopology('orders'), (await differenceOf(emptyTopology('orders'), pinned)).changes);
    expect([rebuilt.groups, rebuilt.slots]).toEqual([topology.groups, topology.slots]);
  });
});
