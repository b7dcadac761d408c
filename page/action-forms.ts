/** What each action is called, and what it asks for. The command checks the values. */
import type { ActionFields, ActionName, FieldName, FieldValues } from '../src/model/page-actions.js';
import type { PageCluster } from '../src/model/page.js';
import { labelled } from './dialog.js';
import { element } from './dom.js';
import { counted, latency } from './format.js';

interface Field<Name extends FieldName = FieldName> {
  readonly name: Name;
  readonly label: string;
  readonly required?: true;
  readonly help?: string;
  readonly placeholder?: string;
  readonly initial?: string;
  /** Pairs of a value and its text. */
  readonly choices?: readonly (readonly [string, string])[];
}

export interface ActionForm<Name extends FieldName = FieldName> {
  readonly title: string;
  /** On the button that confirms. */
  readonly verb: string;
  readonly intro?: string;
  readonly fields?: readonly Field<Name>[];
}

type Forms = {
  readonly [Action in ActionName]: (cluster: PageCluster, values: FieldValues) => ActionForm<ActionFields[Action]>;
};

const RATE = { name: 'rate', label: 'Most keys a second', placeholder: 'no limit' } as const;
const MAX_LATENCY = {
  name: 'maxLatency',
  label: 'Slow down above a latency of',
  placeholder: 'no limit',
  help: 'Such as 20ms.',
} as const;

const runName = ({ moveTitle }: PageCluster): string => `the ${moveTitle.toLowerCase()}`;

export const FORMS: Forms = {
  'move-pause': (cluster) => ({ title: `Pause ${runName(cluster)}`, verb: 'Pause' }),
  'move-resume': (cluster) => ({ title: `Resume ${runName(cluster)}`, verb: 'Resume' }),
  'move-stop': (cluster) => ({ title: `Stop ${runName(cluster)}`, verb: 'Stop' }),
  'move-pace'(cluster) {
    const { rate, batch, pauseMs, maxLatencyMs } = cluster.status.move.pace;
    const now = (value: string | number | undefined): string => `now ${value || 'none'}`;
    return {
      title: `Set the pace of ${runName(cluster)}`,
      verb: 'Set pace',
      intro: 'An empty field stays as it is, and "none" lifts its limit.',
      fields: [
        { ...RATE, placeholder: now(rate) },
        { ...MAX_LATENCY, placeholder: now(maxLatencyMs && latency(maxLatencyMs)) },
        { name: 'batch', label: 'Most slots in a wave', placeholder: now(batch) },
        {
          name: 'pause',
          label: 'Pause between waves',
          placeholder: now(pauseMs && latency(pauseMs)),
          help: 'Such as 30s.',
        },
      ],
    };
  },
  'slot-migrate': ({ status: { groups } }) => ({
    title: 'Move slots',
    verb: 'Move',
    fields: [
      { name: 'slots', label: 'Slots', required: true },
      {
        name: 'target',
        label: 'To group',
        required: true,
        choices: groups.map(({ id, slotCount, master }) => [
          `${id}`,
          `${id} (has ${master ? counted(slotCount, 'slot') : 'no server'})`,
        ]),
      },
      RATE,
      MAX_LATENCY,
    ],
  }),
  rebalance: () => ({
    title: 'Rebalance',
    verb: 'Rebalance',
    intro: 'Moves as few slots as it takes to give each group an equal share. A drained group gets none.',
    fields: [RATE, MAX_LATENCY],
  }),
  'group-drain': (_, { group }) => ({
    title: `Drain group ${group}`,
    verb: 'Drain',
    intro: 'Moves all its slots, with their keys, to the other groups.',
    fields: [RATE, MAX_LATENCY],
  }),
  'group-add': ({ status: { groups } }) => ({
    title: 'Add a group',
    verb: 'Add group',
    intro: 'It starts with no server and no slots.',
    fields: [{ name: 'group', label: 'Group id', required: true, initial: `${(groups.at(-1)?.id ?? 0) + 1}` }],
  }),
  'server-add': (_, { group }) => ({
    title: `Add a server to group ${group}`,
    verb: 'Add server',
    intro: "A group's first server is its master. A later one becomes a replica, and must be empty.",
    fields: [
      { name: 'address', label: 'Address', required: true, placeholder: 'HOST:PORT' },
      { name: 'datacenter', label: 'Datacenter', placeholder: 'none' },
    ],
  }),
  'server-promote': (_, { address }) => ({ title: `Promote ${address}`, verb: 'Promote' }),
  'proxy-add': () => ({
    title: 'Add a proxy',
    verb: 'Add proxy',
    intro: 'Registers a running proxy, and brings it online.',
    fields: [{ name: 'address', label: 'Admin address', required: true, placeholder: 'HOST:11080' }],
  }),
  fix: (_, { finding }) => ({ title: `Fix ${finding}`, verb: 'Fix' }),
};

export interface Control {
  readonly name: FieldName;
  readonly input: HTMLInputElement | HTMLSelectElement;
  readonly row: HTMLElement;
}

export function controlOf(field: Field, values: FieldValues): Control {
  const { name, label, required, help, placeholder, initial = '', choices } = field;
  const shared = { id: `field-${name}`, class: 'field', required: required && '' };
  const typed = { ...shared, placeholder, autocomplete: 'off', autocapitalize: 'off', spellcheck: 'false' };
  const options = choices && [['', 'Choose…'], ...choices].map(([value, text]) => element('option', { value }, text));
  const input = (options ? element('select', shared, options) : element('input', typed)) as Control['input'];
  input.value = values[name] ?? initial;
  return { name, input, row: labelled(label, input, help) };
}
