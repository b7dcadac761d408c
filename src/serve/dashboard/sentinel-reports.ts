/** What a dashboard shows of each sentinel, beyond what an observation asks it. */
import { asFields, asList, asText } from '../../clients/redis.js';
import type { RedisConnection, Reply } from '../../clients/redis.js';
import type { Remotes } from '../../clients/remotes.js';
import { readInfo } from '../../clients/server-info.js';
import type { Observation } from '../../model/observation.js';

type Fields = Readonly<Record<string, string>>;

export interface SentinelReport {
  /** Its INFO. */
  readonly stats: Fields;
  /** By the name of the watch. */
  readonly sentinel: Readonly<Record<string, { readonly master: Fields; readonly slaves: readonly Fields[] }>>;
}

/** By address; only those that answered. */
export type SentinelReports = ReadonlyMap<string, SentinelReport>;

export async function readSentinelReports(remotes: Remotes, seen: Observation): Promise<SentinelReports> {
  const asking = seen.sentinels.flatMap((answer) => {
    if (answer.state !== 'up') return [];
    const names = [...answer.masters.keys()].map((group) => `${seen.recorded.product}-${group}`);
    const report = remotes.sentinel(answer.address).then((sentinel) => readReport(sentinel, names));
    return report.then((found) => [answer.address, found] as const);
  });
  const answers = await Promise.allSettled(asking);
  return new Map(answers.flatMap((answer) => (answer.status === 'fulfilled' ? [answer.value] : [])));
}

async function readReport(sentinel: RedisConnection, names: readonly string[]): Promise<SentinelReport> {
  const watches = names.map(async (name) => {
    const [master, slaves] = await Promise.all(
      ['master', 'slaves'].map((verb) => sentinel.call(['SENTINEL', verb, name])),
    );
    return [name, { master: toFields(master), slaves: asList(slaves).map(toFields) }] as const;
  });
  const [{ fields }, entries] = await Promise.all([readInfo(sentinel), Promise.all(watches)]);
  return { stats: Object.fromEntries(fields), sentinel: Object.fromEntries(entries) };
}

function toFields(reply: Reply | undefined): Fields {
  return Object.fromEntries([...asFields(reply)].map(([name, value]) => [name, asText(value)]));
}
