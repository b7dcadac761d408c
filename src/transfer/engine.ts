/**
 * The engine that copies keys, for both moves and cutovers. It keeps five rules.
 * 1. Looking does no harm: until the switch, the source is only read, in bounded steps.
 * 2. Every key is accounted for: each is copied and compared, or the transfer fails and names it.
 * 3. A switch needs an unbroken lock, and the feed stays on afterwards to detect late writes.
 * 4. Only what was compared is deleted, and only while the server that keeps it (the keeper) is healthy.
 * 5. Doubt is not success.
 */
import { describeSlots } from '../model/change.js';
import { failed } from '../model/errors.js';
import type { CodisError } from '../model/errors.js';
import type { MoveProgress } from '../model/progress.js';
import { Followers } from './followers.js';
import type { FailedWave, Phase, Source, Transfer } from './interfaces.js';
import { purge } from './purge.js';
import { switchWave } from './switch-wave.js';

/** Rounds in a row in which writes outrun the copy, and no slot switches. */
const MAX_STALLED_ROUNDS = 3;

/** The phase names in the progress output, which users' scripts read. The caller reports `done`. */
const SHOWN_AS: Record<Exclude<Phase, 'done'>, MoveProgress['phase']> = {
  copy: 'copy',
  compare: 'verify',
  follow: 'follow',
  switch: 'move',
  purge: 'clean',
};

/** Returns once every slot of the sources has switched, and been purged if the switch wants that. */
export async function runTransfer<S extends Source>(given: Transfer<S>): Promise<void> {
  const followers = await Followers.start(given);
  const { transfer } = followers;
  const { switch: switcher, throttle } = transfer;
  const enter = (phase: keyof typeof SHOWN_AS): void => throttle.enter(SHOWN_AS[phase]);
  const unpurged = [...(transfer.switched ?? [])];
  const purgeSwitched = async (): Promise<void> => {
    if (switcher.release === undefined || unpurged.length === 0) return;
    enter('purge');
    const detectors = followers.all.map(({ lateWrites }) => lateWrites);
    const roundTripMs = Math.max(...transfer.sources.map((source) => source.roundTripMs));
    await switcher.release(unpurged.splice(0), (scope) => purge({ ...transfer, roundTripMs }, scope, detectors));
  };

  try {
    if (followers.remaining().length === 0) await purgeSwitched();
    for (let stalledRounds = 0; followers.remaining().length > 0;) {
      const slots = await followers.followWhile(() => switcher.nextSlots(followers.remaining()));
      const before = followers.remaining().length;

      enter('copy');
      await followers.copy(slots);

      enter('compare');
      await followers.watchSink(slots);
      await followers.compare(slots);
      let hasKeptUp = followers.areReady(slots);

      // Where slots switch in waves, following is a part of the switch.
      enter(switcher.release === undefined ? 'follow' : 'switch');
      for (let last: FailedWave | undefined; ;) {
        const wave = await followers.followWhile(() => switcher.nextWave(followers, transfer.signal, last));
        if (wave === 'compare-again') followers.forgetComparison();
        if (wave === 'end' && (await followers.copyLastWrites())) return;
        if (wave === 'end') hasKeptUp = false;
        if (typeof wave !== 'object') break;

        enter('switch');
        await followers.catchUp(wave.slots);
        const reason = followers.areReady(wave.slots)
          ? await switchWave(transfer, followers.all, wave)
          : 'the writes outran the copy';
        hasKeptUp = reason === undefined || followers.areReady(wave.slots);
        last = reason === undefined ? undefined : { ...wave, reason };
        if (reason === undefined) unpurged.push(...wave.slots);
      }
      await followers.unwatchSink();
      await purgeSwitched();

      stalledRounds = hasKeptUp || followers.remaining().length < before ? 0 : stalledRounds + 1;
      if (stalledRounds === MAX_STALLED_ROUNDS) throw cannotCatchUp(followers.stale(), followers.describeRates());
    }
  } finally {
    await followers.checkLateWrites().finally(() => followers.close());
  }
}

export function cannotCatchUp(slots: readonly number[], cause: string): CodisError {
  return failed('move-stalled', `the copy cannot catch up with the writes to ${describeSlots(slots)}: ${cause}`, {
    hint: 'run it at a quieter time, or on a host nearer the servers; codis-admin key hot shows what is written most',
  });
}
