/** Picks slots to move: on the map by mouse, touch or keys, or by typing. The text field is what holds the choice. */
import { byId, update } from './dom.js';
import { counted } from './format.js';
import { session } from './session.js';
import { runsOf, slotsBetween, slotsIn } from './slots.js';
import type { SlotRun } from './slots.js';

/** A range that is still being drawn, and what was picked before it. */
interface Range {
  readonly anchor: number;
  readonly earlier: ReadonlySet<number>;
}

export class SlotPicker {
  awaitsSecondTap = false;
  private readonly input = byId<HTMLInputElement>('picked');
  private range: Range | undefined;
  private isDragging = false;
  private redraw = (): void => undefined;

  constructor(onMove: (slots: string) => void) {
    this.input.addEventListener('input', () => this.type(this.input.value));
    byId('pick-clear').addEventListener('click', () => this.clear());
    byId('pick').addEventListener('submit', (event) => {
      event.preventDefault();
      onMove(this.input.value);
    });
  }

  get runs(): SlotRun[] {
    return session.isOpen ? runsOf(this.slots) : [];
  }

  get summary(): string {
    return `${counted(this.slots.size, 'slot')} picked.`;
  }

  private get slots(): Set<number> {
    return slotsIn(this.input.value);
  }

  listenTo(map: HTMLElement, slotAt: (event: PointerEvent) => number, redraw: () => void): void {
    this.redraw = redraw;
    map.addEventListener('pointerdown', (event) => {
      if (!session.isOpen || event.pointerType === 'touch' || event.button !== 0) return;
      map.setPointerCapture(event.pointerId);
      this.isDragging = true;
      if (event.shiftKey && this.range) this.extendTo(slotAt(event));
      else this.toggle(slotAt(event));
    });
    map.addEventListener('pointermove', (event) => {
      const slot = slotAt(event);
      // A hand that trembles inside one cell must not pick again what its click has just dropped.
      if (this.isDragging && (slot !== this.range?.anchor || this.slots.has(slot))) this.extendTo(slot);
    });
    map.addEventListener('lostpointercapture', () => (this.isDragging = false));
    // A finger that drags scrolls the page, and the browser then sends no pointerup.
    map.addEventListener('pointerup', (event) => {
      if (session.isOpen && event.pointerType === 'touch') this.tap(slotAt(event));
    });
  }

  /** `next` is the slot that the key takes the cursor to. Says whether the key changed what is picked. */
  takeKey({ key, shiftKey }: KeyboardEvent, slot: number, next: number | undefined): boolean {
    if (!session.isOpen) return false;
    if (key === ' ') this.toggle(slot);
    else if (key === 'Escape') this.clear();
    else if (next !== undefined && shiftKey) this.extendTo(next, slot);
    else {
      if (next !== undefined) this.range = undefined;
      return false;
    }
    return true;
  }

  clear(): void {
    this.type('');
  }

  show(): void {
    byId('pick').hidden = !session.isOpen;
    const help = matchMedia('(pointer: coarse)').matches
      ? 'On the map, tap the first and the last slot of a range.'
      : 'Click or drag on the map, or use Space and Shift with the arrow keys.';
    update(byId('pick-help'), this.slots.size > 0 && `${this.summary} `, help);
    this.redraw();
  }

  private type(text: string): void {
    if (text !== this.input.value) this.input.value = text;
    this.range = undefined;
    this.awaitsSecondTap = false;
    this.show();
  }

  private tap(slot: number): void {
    const isSecond = this.awaitsSecondTap;
    this.awaitsSecondTap = !isSecond && !this.slots.has(slot);
    if (isSecond) this.extendTo(slot);
    else this.toggle(slot);
  }

  private toggle(slot: number): void {
    const { slots } = this;
    this.range = { anchor: slot, earlier: new Set(slots) };
    if (!slots.delete(slot)) slots.add(slot);
    this.write(slots);
  }

  private extendTo(slot: number, start = slot): void {
    this.range ??= { anchor: start, earlier: this.slots };
    this.write(new Set([...this.range.earlier, ...slotsBetween(this.range.anchor, slot)]));
  }

  private write(slots: ReadonlySet<number>): void {
    this.input.value = runsOf(slots)
      .map(([from, to]) => (from === to ? from : `${from}-${to}`))
      .join(',');
    this.show();
  }
}
