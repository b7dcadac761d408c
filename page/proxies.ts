/** The proxies, and the sentinels if there are any. */
import type { PageCluster } from '../src/model/page.js';
import type { ProxyStatus, Status } from '../src/model/status.js';
import { actionButton, buttonRow } from './buttons.js';
import { byId, update } from './dom.js';
import { whole } from './format.js';
import { address, heading, quiet, state, table } from './parts.js';
import type { Column } from './parts.js';

const PROXY_COLUMNS: readonly Column<ProxyStatus>[] = [
  { title: 'Serves', class: 'wide', cell: ({ proxyAddress }) => address(proxyAddress) },
  { title: 'Admin', class: 'wide', cell: ({ adminAddress }) => address(adminAddress) },
  { title: 'State', cell: (proxy) => (proxy.busy ? state('warn', 'held up') : stateOf(proxy.state)) },
  { title: 'Clients', class: 'figure', cell: ({ clients }) => whole(clients) },
  { title: 'Commands/s', class: 'figure', cell: ({ opsPerSecond }) => whole(opsPerSecond) },
];

const SENTINEL_COLUMNS: readonly Column<Status['sentinels'][number]>[] = [
  { title: 'Address', class: 'wide', cell: (sentinel) => address(sentinel.address) },
  { title: 'State', cell: (sentinel) => stateOf(sentinel.state) },
  { title: 'Groups watched', class: 'figure', cell: ({ groupsWatched }) => whole(groupsWatched) },
];

export function showProxies({ status: { proxies, sentinels } }: PageCluster): void {
  update(
    byId('proxies'),
    heading('Proxies', undefined, buttonRow([actionButton('Add proxy', 'proxy-add')])),
    proxies.length > 0 ? table(PROXY_COLUMNS, proxies) : quiet('None is registered.'),
    sentinels.length > 0 && [heading('Sentinels'), table(SENTINEL_COLUMNS, sentinels)],
  );
}

function stateOf(name: string): HTMLElement {
  return state(name === 'online' || name === 'up' ? 'good' : 'bad', name.replace('-', ' '));
}
