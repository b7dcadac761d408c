import { lockStatus } from '../model/lock-owner.js';
import type { LockOwner } from '../model/lock-owner.js';
import { formatDuration } from '../model/quantities.js';
import { joinLines } from '../terminal/layout.js';
import { printable } from '../terminal/printable.js';
import { table } from '../terminal/screen.js';
import type { Result } from '../terminal/terminal.js';
import type { CliCommand } from './command.js';
import type { Session } from './session.js';

export function define(lock: CliCommand): void {
  lock.description("A product's lock lets one dashboard, or one run of this tool, write.").example('lock show');
  lock
    .command('show')
    .description("Show the lock's owner, its age and whether the owner is alive.")
    .example('lock show')
    .handle(show);
  lock
    .command('remove')
    .description('Remove the lock that a dead dashboard left.')
    .option('--force', 'even if its owner is alive')
    .example('lock remove --yes')
    .handle(remove);
}

async function show(session: Session): Promise<Result> {
  const { readLockOwner } = await import('../product/lock-removal.js');
  const cluster = await session.cluster();
  const owner = await readLockOwner(cluster);
  if (owner === undefined) {
    return { json: { locked: false, owner: null }, text: () => `Product ${cluster.requireProduct()} is not locked.` };
  }
  if (owner.alive === false) session.terminal.note('the owner seems gone; to remove its lock: codis-admin lock remove');
  const { ageMs } = lockStatus(owner);
  const row = [
    owner.kind,
    owner.adminAddress || owner.hostname || '-',
    owner.pid ?? '-',
    ageMs === null ? '-' : formatDuration(ageMs),
    owner.alive === undefined ? 'unknown' : owner.alive ? 'yes' : 'no',
  ];
  return {
    json: { locked: true, owner: lockStatus(owner) },
    text: (screen) =>
      joinLines(
        table(screen, ['OWNER', 'WHERE', 'PID', 'AGE', 'ALIVE'], [row]),
        owner.command && printable(`${owner.user} runs: ${owner.command}`),
        owner.reason && printable(`Reason: ${owner.reason}`),
      ),
  };
}

async function remove(session: Session, { force = false }: { force?: boolean }): Promise<Result> {
  const { removeLock } = await import('../product/lock-removal.js');
  const { describeOwner } = await import('../product/lock.js');
  const dryRun = session.options.dryRun === true;
  const step = (owner: LockOwner): string => printable(`remove the lock held by ${describeOwner(owner)}`);
  const confirm = (owner: LockOwner): Promise<void> =>
    session.confirm(({ style }) => `${style.yellow('will')} ${step(owner)}`);
  const owner = await removeLock(await session.cluster(), { force, dryRun, confirm });
  const changes = owner ? [{ kind: 'remove-lock' as const, owner: lockStatus(owner), force }] : [];
  return {
    json: { changed: !dryRun && owner !== undefined, dryRun, changes },
    text({ style }) {
      if (owner === undefined) return 'Nothing to do: the product is not locked.';
      return `${dryRun ? style.yellow('would') : style.green('done:')} ${step(owner)}`;
    },
  };
}
