import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import type { CoordinatorSettings } from '../../src/model/settings.js';
import { coordinatorEnv, deadAddress, runInProcess, tempDir, uniqueName } from '../support/index.js';

/** A product that does not exist yet, and the CLI pointed at it. */
export function productOn(coordinator: CoordinatorSettings, product = uniqueName()) {
  const env = { ...coordinatorEnv(coordinator), CODIS_PRODUCT: product };
  return { coordinator, product, root: `/codis3/${product}`, cli: (...args: string[]) => runInProcess(args, { env }) };
}

export function fileOf(contents: unknown): string {
  const path = join(tempDir(), 'input');
  writeFileSync(path, typeof contents === 'string' || Buffer.isBuffer(contents) ? contents : JSON.stringify(contents));
  return path;
}

/** A restore asks the servers of its dump, so these are on ports of our own that nothing listens on. */
export const SILENT = [await deadAddress(), await deadAddress()].sort();

export function sampleDump(slotCount = 1024) {
  const server = (address: string) => ({ server: address, datacenter: '', action: {}, replica_group: false });
  return {
    slots: Array.from({ length: 1024 }, (_, id) => ({ id, group_id: id < slotCount ? 1 + (id % 2) : 0, action: {} })),
    group: [1, 2].map((id) => ({ id, servers: [server(SILENT[id - 1])], promoting: {}, out_of_sync: false })),
  };
}

export const CODIS_2_DUMP = {
  proxy: null,
  servers: {
    group_1: {
      [SILENT[0]]: { addr: SILENT[0], group_id: 1, type: 'slave' },
      [SILENT[1]]: { addr: SILENT[1], group_id: 1, type: 'master' },
    },
  },
  slots: {
    slot_10: { group_id: 1, id: 10, state: { status: 'online' } },
    slot_2: { group_id: 1, id: 2, state: { status: 'online' } },
    slot_3: { group_id: -1, id: 3, state: { status: 'offline' } },
  },
};
