/**
 * The one way in which keys are copied: for a move and for a cutover. It keeps five rules.
 * 1. Looking does no harm: until the switch, the source is only read, in bounded steps.
 * 2. Every key is accounted for: each is copied and compared, or the transfer fails and names it.
 * 3. A switch needs an unbroken lock, and the feed stays on afterwards as its witness.
 * 4. Only what was compared is deleted, and only while its keeper is sound.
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
const MOST_FRUITLESS_ROUNDS = 3;

/** The progress has its own words for some phases, which pipelines read. The caller says when all is done. */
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
  const { switch: routes, throttle } = transfer;
  const enter = (phase: keyof typeof SHOWN_AS): void => throttle.enter(SHOWN_AS[phase]);
  const unpurged = [...(transfer.switched ?? [])];
  const purgeSwitched = async (): Promise<void> => {
    if (routes.release === undefined || unpurged.length === 0) return;
    enter('purge');
    const witnesses = followers.all.map(({ witness }) => witness);
    await routes.release(unpurged.splice(0), (ends) => purge(transfer, ends, witnesses));
  };

  try {
    if (followers.remaining().length === 0) await purgeSwitched();
    for (let fruitless = 0; followers.remaining().length > 0;) {
      const slots = await followers.followWhile(() => routes.nextSlots(followers.remaining()));
      const before = followers.remaining().length;

      enter('copy');
      await followers.copy(slots);

      enter('compare');
      await followers.watchSink(slots);
      await followers.compare(slots);
      let hasKeptUp = followers.areReady(slots);

      // Where slots switch in waves, following is a part of the switch.
      enter(routes.release === undefined ? 'follow' : 'switch');
      for (let last: FailedWave | undefined; ;) {
        const wave = await followers.followWhile(() => routes.nextWave(followers, transfer.signal, last));
        if (wave === 'compare-again') followers.forgetComparison();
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

      fruitless = hasKeptUp || followers.remaining().length < before ? 0 : fruitless + 1;
      if (fruitless === MOST_FRUITLESS_ROUNDS) throw cannotCatchUp(followers.stale(), followers.describeRates());
    }
  } finally {
    await followers.checkWitnesses().finally(() => followers.close());
  }
}

export function cannotCatchUp(slots: readonly number[], cause: string): CodisError {
  return failed('move-stalled', `the copy cannot catch up with the writes to ${describeSlots(slots)}: ${cause}`, {
    hint: 'run it at a quieter time, or on a host nearer the servers; codis-admin key hot shows what is written most',
  });
}
