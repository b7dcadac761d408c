/**
 * Settings that differ where it matters: between a replica and the master that it would replace, and between masters
 * whose slots can move to each other. A setting that one version lacks, or whose default has changed, is not compared.
 */
import type { Finding } from '../../model/finding.js';
import { factsOf } from '../../model/observation.js';
import type { Observation } from '../../model/observation.js';
import { formatBytes } from '../../model/quantities.js';
import { bufferLimits } from '../../model/server-settings.js';
import { command } from '../../model/shell.js';
import { slotsOwnedBy } from '../../model/topology.js';
import type { Group } from '../../model/topology.js';

type Values = Readonly<Record<string, string>>;

interface Rule {
  readonly name: string;
  /** What a replica's value would do. It is given both values, which differ, and all the replica's settings. */
  inGroup(own: string, masters: string, all: Values): string | false;
  /** What follows if the masters differ. Absent if they may. */
  readonly acrossGroups?: string;
  readonly show?: (value: string) => string;
  /** CONFIG SET cannot change it. */
  readonly needsRestart?: true;
}

const limitOf = (value: string | number): number => Number(value) || Infinity;
const isLower = (own: string | number, masters: string | number): boolean => limitOf(own) < limitOf(masters);
const showBytes = (value: string): string => (value === '0' ? 'unlimited' : formatBytes(Number(value)));

function requestLimit(name: string): Rule {
  return {
    name,
    inGroup: (own, masters) => isLower(own, masters) && 'it may refuse a large value that its master takes',
    acrossGroups: 'a large value may fit one group and not the other',
    show: showBytes,
  };
}

const RULES: readonly Rule[] = [
  {
    name: 'maxmemory',
    // A replica is often given some more on purpose.
    inGroup: (own, masters) =>
      isLower(own, masters)
        ? 'it would evict keys or refuse writes sooner'
        : own === '0' && 'once promoted it would grow without limit',
    show: showBytes,
  },
  {
    name: 'maxmemory-policy',
    inGroup: () => 'a promotion would change which keys are evicted',
    acrossGroups: "whether a key can be evicted depends on its slot's group",
  },
  {
    name: 'databases',
    // Too few are a finding of their own.
    inGroup: (own, masters) => isLower(masters, own) && 'once it is promoted, its master may be unable to follow it',
    acrossGroups: 'slots may be unable to move between them',
    needsRestart: true,
  },
  requestLimit('proto-max-bulk-len'),
  requestLimit('client-query-buffer-limit'),
  {
    name: 'client-output-buffer-limit',
    // A move lowers the limit for subscribers while it runs, and the proxies do not subscribe.
    inGroup: (own, masters) =>
      ['normal', 'slave'].some((kind) => {
        const [ours, theirs] = [own, masters].map((value) => bufferLimits(value).get(kind));
        return ours && theirs && (isLower(ours.hard, theirs.hard) || isLower(ours.soft, theirs.soft));
      }) && 'once promoted it would cut proxies or replicas off sooner',
  },
  {
    name: 'maxclients',
    inGroup: (own, masters) => isLower(own, masters) && 'once promoted it would take fewer connections',
  },
  {
    name: 'min-slaves-to-write',
    inGroup: () => 'a promotion would change when writes are refused',
  },
  // Persistence on the replicas alone is a common choice, so only less of it than the master has is a finding.
  {
    name: 'appendonly',
    inGroup: (own) => own === 'no' && 'once promoted it would lose more in a restart',
    acrossGroups: "what a restart loses depends on a key's group",
  },
  {
    name: 'appendfsync',
    inGroup: (own, masters, all) =>
      all.appendonly === 'yes' &&
      (own === 'no' || masters === 'always') &&
      'once promoted it would lose more in a power failure',
  },
  {
    // The default save points differ between versions.
    name: 'save',
    inGroup: (own, _, all) => own === '' && all.appendonly !== 'yes' && 'once promoted it would save nothing',
  },
  {
    name: 'slave-read-only',
    inGroup: (own) => own === 'no' && 'it acknowledges writes that its next sync erases',
  },
];

/** The settings to read for these findings. None is a password. */
export const COMPARED_SETTINGS = RULES.map(({ name }) => name);

interface Member {
  readonly group: number;
  readonly address: string;
  readonly values: Values;
}

export function differingSettings(seen: Observation): Finding[] {
  const { topology } = seen;
  const masters = topology.groups
    .filter(({ id }) => slotsOwnedBy(topology, id).length > 0)
    .flatMap((group) => membersOf(seen, group)[0] ?? []);
  return [
    ...topology.groups.flatMap((group) => withinGroup(seen, group)),
    ...RULES.flatMap((rule) => acrossGroups(rule, masters)),
  ];
}

/** Undefined for a server that did not give its settings. */
function membersOf(seen: Observation, { id, servers }: Group): (Member | undefined)[] {
  return servers.map(({ server: address }) => {
    const values = factsOf(seen, address)?.config?.values;
    return values && { group: id, address, values };
  });
}

function withinGroup(seen: Observation, group: Group): Finding[] {
  const [master, ...replicas] = membersOf(seen, group);
  return replicas.flatMap((replica) => {
    // A server that was left behind by an upgrade will never take its master's place.
    if (!master || !replica || !factsOf(seen, replica.address)?.canLoadMaster) return [];
    const differences = RULES.flatMap((rule) => {
      const [own, masters] = [replica.values[rule.name], master.values[rule.name]];
      if (own === undefined || masters === undefined || own === masters) return [];
      const effect = rule.inGroup(own, masters, replica.values);
      return effect ? difference(rule, replica, master, ['replica', 'its master'], effect) : [];
    });
    return [...differences, ...wrongLogin(seen, replica)];
  });
}

/** Names each master that differs from most. */
function acrossGroups(rule: Rule, all: readonly Member[]): Finding[] {
  const { name, acrossGroups: effect } = rule;
  const masters = all.filter(({ values }) => values[name] !== undefined);
  const peersOf = (master: Member): number =>
    masters.filter(({ values }) => values[name] === master.values[name]).length;
  const [usual] = masters.toSorted((a, b) => peersOf(b) - peersOf(a));
  if (effect === undefined || usual === undefined) return [];
  return masters
    .filter(({ values }) => values[name] !== usual.values[name])
    .map((master) => difference(rule, master, usual, ['master', `group ${usual.group}'s master`], effect));
}

function difference(
  { name, show = (value) => value || '""', needsRestart }: Rule,
  { group, address, values }: Member,
  other: Member,
  [role, othersRole]: readonly [string, string],
  effect: string,
): Finding {
  const [own, wanted] = [values[name] ?? '', other.values[name] ?? ''];
  const has = `${role} ${address} of group ${group} has ${name} ${show(own)}`;
  // Which of two masters is right is for the operator to say.
  const align =
    role === 'replica'
      ? command`server config set ${name} ${wanted} --server ${address} --rewrite`
      : `choose one: ${command`server config set ${name} VALUE --rewrite`}`;
  return {
    code: 'settings-differ',
    severity: 'warning',
    message: `${has} and ${othersRole} ${other.address} has ${show(wanted)}, so ${effect}`,
    hint: needsRestart ? `give them the same ${name} in their config files, and restart them` : align,
    group,
    address,
    setting: name,
  };
}

/** A link that is up stays up, so this shows only when the replica next connects. */
function wrongLogin(seen: Observation, { group, address }: Member): Finding[] {
  const facts = factsOf(seen, address);
  if (facts?.upstream === undefined || facts.config?.hasOtherMasterAuth !== true) return [];
  const message = `replica ${address} of group ${group} has a masterauth other than the product's password, so it cannot reconnect to its master`;
  const hint = `with that password on stdin: ${command`server config set masterauth - --server ${address} --rewrite`}`;
  return [{ code: 'settings-differ', severity: 'warning', message, hint, group, address, setting: 'masterauth' }];
}
