/** Polls `serve` every second, and marks data that is stale. */
import type { PageView, Trends } from '../src/model/page.js';
import { ActionDialog } from './action-dialog.js';
import { fetchJson } from './api.js';
import { actionButton, handleActionButtons } from './buttons.js';
import { showCoordinator } from './coordinator.js';
import { byId, element, update } from './dom.js';
import { duration } from './format.js';
import { showGroups } from './groups.js';
import { showHealth } from './health.js';
import { showHistory } from './history.js';
import { Jobs } from './jobs.js';
import { KeyBox } from './key-box.js';
import { showMove } from './move.js';
import { handleCopyButtons, state } from './parts.js';
import { Plots } from './plots.js';
import { showProxies } from './proxies.js';
import { session } from './session.js';
import { handleSignIn, showSignIn } from './sign-in.js';
import { SlotMap } from './slot-map.js';
import { SlotPicker } from './slot-picker.js';

const VIEW_INTERVAL_MS = 1000;
const JOBS_INTERVAL_MS = 500;
const TRENDS_INTERVAL_MS = 5000;
/** Data is stale this long after its poll was due. That leaves time for a dead server or two to time out. */
const LATE_AFTER_MS = 10_000;

const jobs = new Jobs(refreshView);
const actionDialog = new ActionDialog(jobs, () => view?.cluster ?? undefined);
const slotPicker = new SlotPicker((slots) => actionDialog.open('slot-migrate', { slots }, () => slotPicker.clear()));
const slotMap = new SlotMap(slotPicker);
const keyBox = new KeyBox((slot) => slotMap.choose(slot));
const plots = new Plots();

let view: PageView | undefined;
/** By this browser's clock, which need not agree with the server's. */
let observedAt = 0;
let isConnected = true;

async function refreshView(): Promise<void> {
  const answer = await fetchJson<PageView>('view').catch(() => undefined);
  isConnected = answer !== undefined;
  if (answer !== undefined) {
    view = answer.body;
    if (!view.acts) session.forget();
    observedAt = Date.now() - Number(answer.headers.get('Observation-Age-Ms'));
    showView(view);
  }
  showFreshness();
  if (isConnected) void keyBox.refresh();
}

async function refreshTrends(): Promise<void> {
  const answer = await fetchJson<Trends>('trends').catch(() => undefined);
  if (answer !== undefined) plots.show(answer.body);
}

function showView({ product, watchdog, acts, cluster }: PageView): void {
  update(byId('product'), product);
  const role = !acts ? 'This page only reads.' : session.isOpen ? 'You can make changes.' : 'Sign in to make changes.';
  update(byId('role'), `${role} The watchdog is ${watchdog ? 'on' : 'off'}.`);
  showSignIn(acts);
  byId('cluster').hidden = cluster === null;
  if (cluster === null) return;
  update(byId('slot-actions'), actionButton('Rebalance', 'rebalance'));
  slotPicker.show();
  slotMap.show(cluster);
  for (const show of [showMove, showGroups, showProxies, showHistory]) show(cluster);
}

function showFreshness(): void {
  const ageMs = Date.now() - observedAt;
  const trouble = staleReason(ageMs);
  const banner = byId('outdated');
  banner.hidden = trouble === undefined;
  document.body.classList.toggle('outdated', trouble !== undefined);
  // Kept from screen readers, which would repeat the alert every second.
  const age = view?.cluster && element('span', { 'aria-hidden': 'true' }, ` What you see is ${duration(ageMs)} old.`);
  update(banner, element('strong', {}, trouble), age);
  update(byId('freshness'), trouble === undefined ? state('good', 'Live') : state('warn', 'Not live'));
  if (view === undefined) return;
  // A failed observation still has the coordinator's members.
  const areMembersCurrent = trouble === undefined || (isConnected && view.failure !== null);
  showHealth(areMembersCurrent ? view : { ...view, coordinator: null }, trouble === undefined);
  showCoordinator(view, areMembersCurrent);
}

function staleReason(ageMs: number): string | undefined {
  if (!isConnected) return 'The connection to codis-admin serve is lost. Trying again.';
  if (view?.failure) return 'The cluster cannot be observed.';
  return ageMs > (view?.intervalMs ?? 0) + LATE_AFTER_MS ? 'No new observation has come.' : undefined;
}

function repeat(task: () => Promise<void>, intervalMs: number): void {
  void task().finally(() => setTimeout(() => repeat(task, intervalMs), intervalMs));
}

/** The header grows with a long product name and with the banner, and a heading that is jumped to must clear it. */
function keepHeadingsVisible(): void {
  const header = byId('header');
  const setPadding = (): void =>
    void (document.documentElement.style.scrollPaddingTop = `${header.offsetHeight + 8}px`);
  new ResizeObserver(setPadding).observe(header);
}

keepHeadingsVisible();
handleCopyButtons();
handleSignIn();
handleActionButtons((action, values) => actionDialog.open(action, values));
session.onChange = () => {
  if (view === undefined) return;
  showView(view);
  showFreshness();
};
repeat(() => jobs.refresh(), JOBS_INTERVAL_MS);
repeat(refreshView, VIEW_INTERVAL_MS);
repeat(refreshTrends, TRENDS_INTERVAL_MS);
// A browser slows or stops the timers of a tab that is out of sight.
document.addEventListener('visibilitychange', () => {
  if (document.hidden) return;
  if (view !== undefined) showFreshness();
  void refreshView();
});
