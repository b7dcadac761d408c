import type { Context } from '../clients/context.js';
import type { Backend } from '../product/backend.js';
import type { Store } from '../zk-store/store.js';

/** The backend for when no dashboard runs. The editor is loaded only by a command that edits. */
export function directBackend(context: Context, store: Store, product: string): Backend {
  return {
    via: 'coordinator',
    product,
    read: () => store.load(product),
    records: () => Promise.resolve(store.records(product)),
    findStore: () => Promise.resolve(store),
    edit: async (request) => (await import('./direct-editor.js')).openEditor(context, store, product, request),
  };
}
