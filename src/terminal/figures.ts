/** Table cells for figures. Null is a figure that is not known. */
import { formatBytes, formatNumber } from '../model/quantities.js';
import type { Cell } from './screen.js';

export function figureCell(value: number | null, format: (value: number) => string = formatNumber): Cell {
  return { text: value === null ? '-' : format(value), right: true };
}

export function bytesCell(bytes: number | null): Cell {
  return figureCell(bytes, formatBytes);
}

export function shareCell(part: number | null, whole: number): Cell {
  return figureCell(whole > 0 ? part : null, (value) => `${((100 * value) / whole).toFixed(1)}%`);
}

export function idCell(id: number | null): Cell {
  return figureCell(id, String);
}
