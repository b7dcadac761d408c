/** The members of the coordinator's ensemble, for `status` and `check`. */
import { COORDINATOR_NAMES } from '../../model/coordinator.js';
import type { CoordinatorStatus, MemberStatus } from '../../model/coordinator.js';
import { wrap } from '../layout.js';
import { printable } from '../printable.js';
import type { Screen } from '../screen.js';

export function coordinatorLines(screen: Screen, coordinator: CoordinatorStatus | null): string[] {
  if (coordinator === null) return [];
  const label = COORDINATOR_NAMES[coordinator.kind].toUpperCase();
  const indent = ' '.repeat(label.length + 2);
  const entries = coordinator.members.map((member) => `${printable(member.address)} ${stateOf(screen, member)}`);
  return wrap(entries, screen.width - indent.length, '  ').map(
    (line, index) => (index === 0 ? `${screen.style.bold(label)}  ` : indent) + line,
  );
}

function stateOf({ style }: Screen, { state, role, latencyMs }: MemberStatus): string {
  if (state === 'up') return `${style.green(role)} ${latencyMs}ms`;
  return style.red(state === 'unreachable' ? 'DEAD' : 'NOT SERVING');
}
