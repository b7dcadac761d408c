/** The product's metadata in Codis's filesystem layout, read once and then only overwritten, as a dashboard does. */
import { existsSync, mkdirSync, readdirSync, readFileSync, renameSync, rmSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';

const padded = (id) => String(id).padStart(4, '0');

export class Store {
  constructor({ coordinator_name, coordinator_addr, product_name }, model) {
    if (coordinator_name !== 'filesystem') throw new Error('the stand-in dashboard knows only the filesystem');
    this.temporary = join(coordinator_addr, 'stand-in.tmp');
    this.root = join(coordinator_addr, 'data/codis3', product_name);
    if (this.#read('topom')) throw new Error(`store: acquire lock of ${product_name} failed`);
    this.#write('topom', model);
    this.slots = Array.from(
      { length: 1024 },
      (_, id) => this.#read(`slots/slot-${padded(id)}`) ?? { id, group_id: 0, action: {} },
    );
    this.groups = new Map(this.#readAll('group').map((group) => [group.id, group]));
    this.proxies = new Map(this.#readAll('proxy').map((proxy) => [proxy.token, proxy]));
    this.sentinels = this.#read('sentinel') ?? { out_of_sync: false };
  }

  saveSlot(slot) {
    this.slots[slot.id] = slot;
    this.#write(`slots/slot-${padded(slot.id)}`, slot);
  }

  saveGroup(group) {
    this.groups.set(group.id, group);
    this.#write(`group/group-${padded(group.id)}`, group);
  }

  saveProxy(proxy) {
    this.proxies.set(proxy.token, proxy);
    this.#write(`proxy/proxy-${proxy.token}`, proxy);
  }

  removeGroup(id) {
    this.groups.delete(id);
    rmSync(join(this.root, `group/group-${padded(id)}`));
  }

  removeProxy(token) {
    this.proxies.delete(token);
    rmSync(join(this.root, `proxy/proxy-${token}`));
  }

  unlock() {
    rmSync(join(this.root, 'topom'), { force: true });
  }

  #read(name) {
    const file = join(this.root, name);
    return existsSync(file) ? JSON.parse(readFileSync(file, 'utf8')) : undefined;
  }

  #readAll(directory) {
    const names = existsSync(join(this.root, directory)) ? readdirSync(join(this.root, directory)) : [];
    return names.map((name) => this.#read(`${directory}/${name}`));
  }

  #write(name, value) {
    mkdirSync(dirname(join(this.root, name)), { recursive: true });
    writeFileSync(this.temporary, JSON.stringify(value, null, 4));
    renameSync(this.temporary, join(this.root, name));
  }
}
