/** The 1024 slots, by group or by keys, with a cursor for the pointer, the arrow keys and the key box. */
import type { PageCluster, SlotRange } from '../src/model/page.js';
import { announce, byId, element, update } from './dom.js';
import { counted, whole } from './format.js';
import { hueOf } from './parts.js';
import type { SlotPicker } from './slot-picker.js';
import { rowsOf, SLOT_COUNT } from './slots.js';

export class SlotMap {
  private readonly map = byId('map');
  private cluster: PageCluster | undefined;
  private chosen: number | undefined;
  /** What the cells were last drawn from, since they seldom change and there can be 1024. */
  private drawn = '';

  constructor(private readonly picker: SlotPicker) {
    picker.listenTo(
      this.map,
      (event) => this.slotAt(event),
      () => this.draw(),
    );
    byId('map-mode').addEventListener('change', () => this.draw());
    new ResizeObserver(() => this.draw()).observe(this.map);
    this.map.addEventListener('pointermove', (event) => this.choose(this.slotAt(event)));
    this.map.addEventListener('pointerdown', (event) => this.choose(this.slotAt(event)));
    this.map.addEventListener('mouseleave', () => this.choose(undefined));
    this.map.addEventListener('focus', () => this.choose(this.chosen ?? 0));
    this.map.addEventListener('blur', () => this.choose(undefined));
    this.map.addEventListener('keydown', (event) => this.step(event));
  }

  show(cluster: PageCluster): void {
    this.cluster = cluster;
    this.draw();
  }

  choose(slot: number | undefined): void {
    this.chosen = slot;
    const { cluster, columns } = this;
    if (cluster === undefined) return;
    const cursor = byId('map-cursor');
    cursor.hidden = slot === undefined;
    if (slot !== undefined) cursor.style.cssText = placeOf(slot, columns);
    const legend = this.byKeys ? keysLegend(cluster) : groupLegend(cluster, columns);
    const prompt = this.picker.awaitsSecondTap && element('strong', {}, 'Tap the other end of the range. ');
    update(byId('map-readout'), prompt, slot === undefined ? !prompt && legend : describeSlot(cluster, slot));
  }

  /** The style sheet picks it to suit the screen. */
  private get columns(): number {
    return Number(getComputedStyle(this.map).getPropertyValue('--columns'));
  }

  private get byKeys(): boolean {
    return byId('map-mode').querySelector('[value=keys]:checked') !== null;
  }

  private draw(): void {
    if (this.cluster === undefined) return;
    const { byKeys, columns } = this;
    const { ranges, slotKeys } = this.cluster;
    const source = JSON.stringify([columns, byKeys ? slotKeys.counts : ranges]);
    if (source !== this.drawn) {
      update(byId('map-cells'), byKeys ? keyCells(slotKeys.counts) : ranges.map((range) => rangeCells(range, columns)));
    }
    this.drawn = source;
    this.drawPicked();
    this.choose(this.chosen);
  }

  private drawPicked(): void {
    const { columns } = this;
    const blocks = this.picker.runs
      .flatMap(([from, to]) => rowsOf(from, to, columns))
      .map(({ first, length }) => element('span', { style: `${placeOf(first, columns)}; --length: ${length}` }));
    update(byId('map-picked'), blocks);
  }

  private slotAt({ clientX, clientY }: PointerEvent): number {
    const { left, top, width, height } = this.map.getBoundingClientRect();
    const { columns } = this;
    const cell = (share: number, count: number): number => Math.max(0, Math.min(count - 1, Math.floor(share * count)));
    return cell((clientY - top) / height, SLOT_COUNT / columns) * columns + cell((clientX - left) / width, columns);
  }

  private step(event: KeyboardEvent): void {
    const { columns, chosen = 0 } = this;
    const steps: Readonly<Record<string, number>> = {
      ArrowLeft: -1,
      ArrowRight: 1,
      ArrowUp: -columns,
      ArrowDown: columns,
      Home: -SLOT_COUNT,
      End: SLOT_COUNT,
    };
    const step = steps[event.key];
    const next = Math.max(0, Math.min(SLOT_COUNT - 1, chosen + (step ?? 0)));
    const hasPicked = this.picker.takeKey(event, chosen, step === undefined ? undefined : next);
    if (step === undefined && !hasPicked) return;
    event.preventDefault();
    this.choose(next);
    announce(hasPicked ? this.picker.summary : byId('map-readout').textContent);
  }
}

function placeOf(slot: number, columns: number): string {
  return `--column: ${slot % columns}; --row: ${Math.floor(slot / columns)}`;
}

/** Each block bears the group's number, so colour is only an aid. */
function rangeCells({ from, to, group, target, trouble }: SlotRange, columns: number): HTMLElement[] {
  const kind = group === null ? 'unassigned' : trouble !== null ? 'troubled' : target === null ? 'owned' : 'moving';
  return rowsOf(from, to, columns).map(({ length }) => {
    const name = `${group ?? 'none'}`;
    const labels =
      trouble === null ? [target === null ? name : `${name}→${target}`, name] : [`✕ ${name} ${trouble}`, '✕'];
    const label = labels.find((text) => text.length <= length * 1.4);
    const style = `grid-column: span ${length}; --hue: ${hueOf(group ?? 0)}; --target-hue: ${hueOf(target ?? 0)}`;
    return element('span', { class: kind, style }, label);
  });
}

function keyCells(counts: readonly (number | null)[]): HTMLElement[] {
  const most = Math.max(1, ...counts.map((count) => count ?? 0));
  // The square root keeps the other slots in sight beside one that a hash tag has filled.
  return counts.map((count) =>
    count === null
      ? element('span', { class: 'uncounted' })
      : element('span', { class: 'keys', style: `--share: ${Math.sqrt(count / most).toFixed(2)}` }),
  );
}

function groupLegend({ ranges }: PageCluster, columns: number): string {
  const moving = ranges.some(({ target }) => target !== null) ? ' Striped slots are moving.' : '';
  return `${columns} slots to a row, marked with their group.${moving}`;
}

function keysLegend({ slotKeys: { counts, estimated } }: PageCluster): string {
  const most = Math.max(...counts.map((count) => count ?? -1));
  if (most < 0) return 'No keys have been counted yet.';
  const fullest = `Slot ${counts.indexOf(most)} has the most: ${estimated ? 'about ' : ''}${whole(most)}.`;
  return `The taller, the more keys. ${fullest}${counts.includes(null) ? ' Outlined slots are not counted.' : ''}`;
}

function describeSlot({ ranges, slotKeys }: PageCluster, slot: number): string {
  const { group = null, target = null, trouble = null } = ranges.find(({ to }) => slot <= to) ?? {};
  const count = slotKeys.counts[slot] ?? null;
  const owner = group === null ? 'unassigned' : `group ${group}${trouble === null ? '' : ` (${trouble})`}`;
  const keys = count === null ? '' : ` · ${slotKeys.estimated ? 'about ' : ''}${counted(count, 'key')}`;
  return `Slot ${slot} · ${owner}${target === null ? '' : `, moving to group ${target}`}${keys}`;
}
