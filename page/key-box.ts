/** Says where a key lives, as its name is typed. */
import type { KeyHome } from '../src/model/page.js';
import { ask } from './api.js';
import { byId, element, update } from './dom.js';
import type { Child } from './dom.js';
import { address, groupChip, quiet } from './parts.js';

export class KeyBox {
  private readonly input = byId<HTMLInputElement>('key');
  private shownSlot: number | undefined;

  constructor(private readonly showSlot: (slot: number | undefined) => void) {
    this.input.addEventListener('input', () => void this.refresh());
    byId('locate').addEventListener('submit', (event) => {
      event.preventDefault();
      this.showSlot(this.shownSlot);
    });
  }

  /** Also called as the page updates, since the key's slot may move. */
  async refresh(): Promise<void> {
    const key = this.input.value;
    const query = new URLSearchParams({ key }).toString();
    const answer = key === '' ? undefined : await ask<KeyHome>(`locate?${query}`).catch(() => undefined);
    if (key !== this.input.value) return;
    const home = answer?.body;
    update(byId('key-home'), home ? describeHome(home) : key !== '' && 'Not known: serve does not answer.');
    if (home?.slot !== this.shownSlot) this.showSlot(home?.slot);
    this.shownSlot = home?.slot;
  }
}

function describeHome({ slot, places, target }: KeyHome): Child {
  const servers = places.map(({ group, server }, index) => [
    index === 0 ? ' on group ' : ' or, once it has moved, on group ',
    groupChip(group),
    server === null ? ', which has no server' : [' ', address(server)],
  ]);
  return [
    element('strong', {}, `Slot ${slot}`),
    places.length === 0 ? ', which no group owns' : servers,
    places.length === 1 && target !== null && target !== places[0]?.group && quiet(` · moving to group ${target}`),
  ];
}
