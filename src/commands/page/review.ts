/** Holds a command of the page to the dry run that the operator confirmed. */
import { createHash } from 'node:crypto';
import { describeChange, movesSlots } from '../../model/change.js';
import { refused } from '../../model/errors.js';
import { unfinishedSlots } from '../../model/moves.js';
import type { DryRun } from '../../model/page-actions.js';
import { RUN_NAMES } from '../../model/run.js';
import type { Plan } from '../../product/backend.js';
import { mayResume } from '../../serve/action-lines.js';
import type { Approval } from '../../serve/actions.js';
import { groupBalances } from '../../terminal/plan.js';
import type { Proposal } from '../session.js';

export class Review {
  /** What the command has proposed so far, and was not kept from. */
  shown: { readonly dryRun: DryRun; readonly approval: Approval } = {
    dryRun: { changes: [], groups: [], forecast: null },
    approval: { changes: [], states: [] },
  };
  private hasBegun = false;

  constructor(
    /** Absent in a dry run. */
    private readonly approval: Approval | undefined,
    private readonly onBegin: () => void,
  ) {}

  /** Throws unless the command may go on. An edit proposes under the product's lock, so no other can come between. */
  take(proposal: Proposal): void {
    if ('order' in proposal) refuseOtherWork(proposal);
    const changes = 'order' in proposal ? proposal.lines : proposal.changes.flatMap(describeChange);
    const state = createHash('sha256')
      .update(JSON.stringify(stateOf(proposal)))
      .digest('hex');
    if (this.approval === undefined) return this.record(proposal, changes, state);
    const { changes: approved, states } = this.approval;
    // A repair goes in rounds, and its own first round changes the state.
    if (!changes.every((line) => approved.includes(line)) || !(this.hasBegun || states.includes(state))) {
      throw refused('plan-stale', 'the cluster has changed since the preview', { hint: 'preview it again' });
    }
    this.record(proposal, changes, state);
    this.hasBegun ||= changes.length > 0;
    if (this.hasBegun) this.onBegin();
  }

  private record(proposal: Proposal, lines: readonly string[], state: string): void {
    const changes = [...this.shown.approval.changes, ...lines];
    const plan = 'order' in proposal ? undefined : proposal;
    const groups = (plan ? groupBalances(plan) : [])
      .filter(({ before, after }) => before.slots !== after.slots)
      .map(({ id, before, after }) => ({ id, slotsBefore: before.slotCount, slotsAfter: after.slotCount }));
    this.shown = {
      dryRun: { changes, groups, forecast: plan?.estimate ?? null },
      approval: { changes, states: [...this.shown.approval.states, state] },
    };
  }
}

function refuseOtherWork({ order, status }: Extract<Proposal, { order: unknown }>): void {
  if (order.action !== 'resume' || mayResume(status)) return;
  const message = `the page does not resume the ${RUN_NAMES[status.kind ?? 'move']}`;
  throw refused('edit-not-served', message, { hint: 'codis-admin move resume' });
}

/** What must be as it was. Figures that traffic changes are left out: the command's checks read them afresh. */
function stateOf(proposal: Proposal): unknown {
  if (!('order' in proposal)) return layoutOf(proposal);
  const { id, state } = proposal.status;
  return [id, state];
}

function layoutOf({ before, changes }: Plan): unknown {
  const unfinished = unfinishedSlots(before).map(({ slot, source, target }) => [slot, source, target]);
  // A running move changes owners all the time, so a promotion beside it could otherwise never be confirmed.
  const ignoresSlots = unfinished.length > 0 && !changes.some(movesSlots);
  return [
    before.groups.map(({ id, servers }) => [id, servers.map(({ server, replica_group }) => [server, replica_group])]),
    before.proxies.map(({ token }) => token),
    before.sentinels.servers ?? [],
    before.journal.drained,
    before.journal.cutover !== undefined,
    ignoresSlots || [before.slots.map(({ group_id }) => group_id), unfinished],
  ];
}
