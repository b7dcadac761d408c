/** Plots of the last hour. Each shows its newest figure, or the one under the pointer. */
import type UPlot from 'uplot';
import type { TrendName, Trends } from '../src/model/page.js';
import { byId, element, update } from './dom.js';
import { bytes, latency, moment, short, whole } from './format.js';

/** Loaded by a script tag. */
declare const uPlot: typeof UPlot;

interface PlotSpec {
  readonly name: TrendName;
  readonly title: string;
  readonly format: (value: number | null) => string;
  readonly formatTick?: (value: number) => string;
  /** The distances between ticks to choose from, where round decimal ones will not do. */
  readonly steps?: number[];
}

const HEIGHT = 96;
const MIN_SPAN_SECONDS = 60;
const POWERS_OF_TWO = Array.from({ length: 50 }, (_, power) => 2 ** power);

const PLOT_SPECS: readonly PlotSpec[] = [
  { name: 'commands', title: 'Commands/s', format: whole },
  { name: 'latency', title: 'Mean latency', format: latency, formatTick: latency },
  { name: 'errors', title: 'Errors/s', format: short },
  { name: 'clients', title: 'Clients', format: whole },
  { name: 'keys', title: 'Keys', format: whole },
  { name: 'memory', title: 'Memory', format: bytes, formatTick: bytes, steps: POWERS_OF_TWO },
];

export class Plots {
  private readonly plots = PLOT_SPECS.map((spec) => ({ spec, plot: createPlot(spec) }));

  show(trends: Trends): void {
    for (const { spec, plot } of this.plots) plot.setData([trends.at, trends[spec.name]]);
    const [first] = trends.at;
    update(byId('trends-note'), first !== undefined && `since ${moment(new Date(first * 1000))}`);
  }
}

function createPlot({ title, format, formatTick = short, steps }: PlotSpec): UPlot {
  const [label, figure, area] = [element('span', { class: 'quiet' }, title), element('strong', {}), element('div', {})];
  byId('plots').append(element('figure', {}, element('figcaption', {}, label, figure), area));
  const showFigure = ({ cursor: { idx: pointed }, data: [times, values = []] }: UPlot): void => {
    const time = typeof pointed === 'number' ? times[pointed] : undefined;
    update(label, time === undefined ? title : moment(new Date(time * 1000)));
    update(figure, format(values[pointed ?? values.length - 1] ?? null));
  };
  const axis: UPlot.Axis = { stroke: () => colour('--quiet'), font: '10px system-ui', ticks: { show: false }, gap: 3 };
  const options: UPlot.Options = {
    width: 0,
    height: HEIGHT,
    padding: [8, 14, 0, 0],
    legend: { show: false },
    cursor: { y: false, drag: { x: false }, sync: { key: 'trends' } },
    scales: {
      x: { range: (_, first, last) => [Math.min(first, last - MIN_SPAN_SECONDS), last] },
      y: { range: (_, _least, most) => [0, most > 0 ? most * 1.15 : 1] },
    },
    axes: [
      {
        ...axis,
        size: 18,
        space: 50,
        grid: { show: false },
        incrs: [60, 120, 300, 600, 900, 1800, 3600],
        values: '{HH}:{mm}',
      },
      {
        ...axis,
        size: 42,
        space: 22,
        incrs: steps,
        grid: { stroke: () => colour('--line'), width: 1 },
        values: (_, ticks) => ticks.map(formatTick),
      },
    ],
    series: [{}, { stroke: () => colour('--busy'), fill: () => colour('--plot'), width: 1.5, points: { show: false } }],
    hooks: { setCursor: [showFigure], setData: [showFigure] },
  };
  const plot = new uPlot(options, [[], []], area);
  new ResizeObserver(() => plot.setSize({ width: area.clientWidth, height: HEIGHT })).observe(area);
  matchMedia('(prefers-color-scheme: dark)').addEventListener('change', () => plot.redraw());
  return plot;
}

function colour(name: string): string {
  return getComputedStyle(document.body).getPropertyValue(name);
}
