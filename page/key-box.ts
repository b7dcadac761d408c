/** Shows a key's slot, group and server as its name is typed. */
import type { KeyLookup } from '../src/model/page.js';
import { fetchJson, HttpError } from './api.js';
import { byId, element, update } from './dom.js';
import type { Child } from './dom.js';
import { address, groupChip, quiet } from './parts.js';

/** `serve` takes 16 KB of request headers, and a reverse proxy often 8 KB. */
const MAX_QUERY_LENGTH = 8000;

export class KeyBox {
  private readonly input = byId<HTMLInputElement>('key');
  private shownSlot: number | undefined;
  /** The box drops the line breaks of a pasted name, which would then pass for another key. */
  private hasLostLineBreak = false;

  constructor(private readonly showSlot: (slot: number | undefined) => void) {
    this.input.addEventListener('paste', ({ clipboardData }) => {
      const { value, selectionStart, selectionEnd } = this.input;
      const replacesAll = selectionStart === 0 && selectionEnd === value.length;
      const hasLineBreak = /[\r\n]/.test(clipboardData?.getData('text').trimEnd() ?? '');
      this.hasLostLineBreak = hasLineBreak || (this.hasLostLineBreak && !replacesAll);
    });
    this.input.addEventListener('input', () => {
      if (this.input.value.length <= 1) this.hasLostLineBreak = false;
      void this.refresh();
    });
    byId('locate').addEventListener('submit', (event) => {
      event.preventDefault();
      this.showSlot(this.shownSlot);
    });
  }

  /** Also called as the page updates, since the key's slot may move. */
  async refresh(): Promise<void> {
    const key = this.input.value;
    const answer = key === '' ? '' : await this.locate(key);
    if (key !== this.input.value) return;
    const slot = typeof answer === 'string' ? undefined : answer.slot;
    update(byId('key-home'), typeof answer === 'string' ? answer : describeLocation(answer));
    if (slot !== this.shownSlot) this.showSlot(slot);
    this.shownSlot = slot;
  }

  /** Returns the key's location, or why it is not known. */
  private async locate(key: string): Promise<KeyLookup | string> {
    const query = new URLSearchParams({ key }).toString();
    if (this.hasLostLineBreak) return 'This box cannot hold a line break. Use codis-admin key locate --hex.';
    if (query.length > MAX_QUERY_LENGTH) return 'This name is too long for the page. Use codis-admin key locate.';
    try {
      return (await fetchJson<KeyLookup>(`locate?${query}`)).body;
    } catch (error) {
      return `Not known: serve ${error instanceof HttpError ? 'cannot look it up just now' : 'does not answer'}.`;
    }
  }
}

function describeLocation({ slot, places, target }: KeyLookup): Child {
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
