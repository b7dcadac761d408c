/** The top of the page: whether the cluster is healthy, and if not, what is wrong and how to fix it. */
import type { PageCluster, PageFinding, PageView } from '../src/model/page.js';
import { actionButton, buttonRow } from './buttons.js';
import { byId, element, update } from './dom.js';
import type { Child } from './dom.js';
import { counted, sentence, whole } from './format.js';
import { advice, sign, SIGNS } from './parts.js';
import type { Tone } from './parts.js';

/** The rest are collapsed, so that many findings do not push the other sections off the screen. */
const VISIBLE_FINDINGS = 4;

interface Verdict {
  readonly tone: Tone;
  readonly title: string;
}

const UNKNOWN: Verdict = { tone: 'unknown', title: 'Health unknown' };
const NO_QUORUM: Verdict = { tone: 'bad', title: 'The coordinator has no quorum' };

/** Old data gives no verdict: it would go on saying "Healthy" through an outage. */
export function showHealth({ product, failure, cluster, coordinator }: PageView, isCurrent: boolean): void {
  const last = cluster && verdictOf(cluster);
  const hasLostQuorum =
    coordinator?.quorum === false && coordinator.members.some(({ state }) => state === 'not-serving');
  const { tone, title } = isCurrent && last ? last : hasLostQuorum ? NO_QUORUM : UNKNOWN;
  const summary = cluster && last && (isCurrent ? inventory(cluster) : `When last seen: ${last.title.toLowerCase()}`);
  document.title = `${SIGNS[tone]} ${product}: ${title}`;
  const section = byId('health');
  section.className = `card ${tone}`;
  update(
    section,
    element(
      'div',
      { class: 'verdict' },
      sign(tone),
      element('div', {}, element('h2', { 'aria-live': 'polite' }, title), element('p', { class: 'quiet' }, summary)),
    ),
    findingList(failure ? [failure] : (cluster?.findings ?? [])),
  );
}

function verdictOf({ status, findings }: PageCluster): Verdict {
  const problems = findings.filter(({ severity }) => severity === 'problem').length;
  if (status.verdict === 'degraded') return { tone: 'bad', title: counted(problems, 'problem') };
  if (status.cutover !== null) return { tone: 'busy', title: 'Cut over' };
  const warnings = findings.length - problems;
  const caveat = warnings > 0 ? `, with ${counted(warnings, 'warning')}` : '';
  if (status.verdict === 'busy' && status.move.state === 'none')
    return { tone: 'busy', title: `A change is under way${caveat}` };
  return { tone: 'good', title: `Healthy${caveat}` };
}

function inventory({ status: { groups, proxies, slots, via } }: PageCluster): string {
  const servers = groups.flatMap(({ master, replicas }) => (master ? [master, ...replicas] : replicas));
  const share = (good: number, total: string, all: number): string =>
    good === all ? total : `${whole(good)} of ${total}`;
  const up = servers.filter(({ state }) => state === 'up').length;
  const online = proxies.filter(({ state }) => state === 'online').length;
  return [
    `${share(slots.assigned, '1,024 slots', 1024)} on ${counted(groups.length, 'group')}`,
    `${share(up, counted(servers.length, 'server'), servers.length)} up`,
    `${share(online, counted(proxies.length, 'proxy', 'proxies'), proxies.length)} online`,
    ...(via === 'dashboard' ? ['a dashboard is in charge'] : []),
  ].join(' · ');
}

function findingList(findings: readonly PageFinding[]): Child {
  const list = (some: readonly PageFinding[]): HTMLElement =>
    element('ul', { class: 'findings' }, some.map(findingItem));
  const others = findings.slice(VISIBLE_FINDINGS);
  return [
    findings.length > 0 && list(findings.slice(0, VISIBLE_FINDINGS)),
    others.length > 0 && element('details', {}, element('summary', {}, `${others.length} more`), list(others)),
  ];
}

function findingItem({ severity, message, hint, fix }: PageFinding): HTMLElement {
  return element(
    'li',
    {},
    sign(severity === 'problem' ? 'bad' : 'warn'),
    element('p', {}, element('span', { class: 'unseen' }, `${severity}: `), sentence(message)),
    advice(hint),
    fix !== null && buttonRow([actionButton('Fix', 'fix', { finding: fix }, `Fix: ${message}`)]),
  );
}
