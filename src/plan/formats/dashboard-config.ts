/** Reads a Codis `dashboard.toml`. Keys that this tool has no use for are ignored, and never checked. */
import { hasCode, messageOf, usage } from '../../model/errors.js';
import type { CodisError } from '../../model/errors.js';
import { LONGEST_DURATION_MS, parseBytes, parseLongDuration, parseWholeNumber } from '../../model/quantities.js';
import type { ForwardMethod, MigrationSettings, SentinelSettings } from '../../model/settings.js';
import { SLOT_COUNT } from '../../model/slots.js';
import { parseProductName } from '../../model/topology.js';
import { parseChoice } from '../../model/user-input.js';
import { fromCodisToml, parseToml } from './toml.js';

/** What the file does not give, or gives as an empty string, is undefined. */
export interface DashboardConfig {
  /** Unchecked, since a flag may replace a coordinator that only a fork has. */
  readonly coordinatorName?: string;
  readonly coordinatorAddress?: string;
  readonly coordinatorAuth?: string;
  readonly product?: string;
  readonly auth?: string;
  readonly migration?: Partial<MigrationSettings>;
  readonly sentinel?: Partial<SentinelSettings>;
}

const CODIS_2_KEY = /^[ \t]*(zk|product|dashboard_addr|proxy_id)[ \t]*=/im;
const CODIS_3_KEY = /^[ \t]*["']?(coordinator_name|coordinator_addr|product_name)\b/im;
const KNOWN_KEY = /^(coordinator|product|migration|sentinel)_/;

export async function parseDashboardConfig(text: string, fileName: string): Promise<DashboardConfig> {
  const values = await readValues(text, fileName);

  /** No message shows a value before `parse` has it, and passwords have no `parse`. */
  function read<T>(key: string, parse: (text: string) => T, types = ['string', 'number', 'bigint']): T | undefined {
    const value = values.get(key) as string | number | undefined;
    if (value === undefined || value === '') return undefined;
    if (!types.includes(typeof value)) {
      throw badConfig(
        `${fileName}: ${key} must be ${types.length === 1 ? 'a string in quotes' : 'a number or a string'}`,
      );
    }
    if (String(value).includes('\ufffd')) throw badConfig(`${fileName}: ${key} is not UTF-8`, 'save the file as UTF-8');
    try {
      return parse(String(value));
    } catch (error) {
      throw badConfig(`${fileName}: ${key}: ${messageOf(error)}`);
    }
  }
  const string = (key: string): string | undefined => read(key, String, ['string']);
  const count = (key: string): number | undefined => read(key, (digits) => parseWholeNumber(digits, 'the value', 1));
  const duration = (key: string): number | undefined => read(key, (amount) => positive(parseLongDuration(amount)));

  const migrationTimeoutMs = duration('migration_timeout');
  const slotCount = count('max_slot_num') ?? SLOT_COUNT;
  if (slotCount !== SLOT_COUNT) {
    throw badConfig(`${fileName}: max_slot_num is ${slotCount}, and only ${SLOT_COUNT} slots are supported`);
  }
  return {
    coordinatorName: string('coordinator_name'),
    coordinatorAddress: string('coordinator_addr'),
    coordinatorAuth: string('coordinator_auth'),
    product: read('product_name', parseProductName, ['string']),
    auth: string('product_auth'),
    migration: {
      method: read('migration_method', parseMethod, ['string']),
      asyncMaxBulks: count('migration_async_maxbulks'),
      asyncMaxBytes: read('migration_async_maxbytes', (size) => positive(parseBytes(size))),
      asyncNumKeys: count('migration_async_numkeys'),
      timeoutMs: migrationTimeoutMs && Math.min(migrationTimeoutMs, LONGEST_DURATION_MS),
    },
    sentinel: {
      quorum: count('sentinel_quorum'),
      parallelSyncs: count('sentinel_parallel_syncs'),
      downAfterMs: duration('sentinel_down_after'),
      failoverTimeoutMs: duration('sentinel_failover_timeout'),
      notificationScript: string('sentinel_notification_script'),
      clientReconfigScript: string('sentinel_client_reconfig_script'),
    },
  };
}

/** By key in lower case, since Codis ignores case. Refuses the files that get mistaken for a dashboard.toml. */
async function readValues(text: string, fileName: string): Promise<Map<string, unknown>> {
  const document = await parseToml(fromCodisToml(text), fileName).catch((error: unknown) => {
    if (!hasCode(error, 'bad-toml') || !CODIS_2_KEY.test(text) || CODIS_3_KEY.test(text)) throw error;
    throw badConfig(
      `${fileName} is a Codis 2 config.ini, not a Codis 3 dashboard.toml`,
      'give its zk, product and password as --zookeeper, --product and --auth; for the metadata, see codis-admin config convert --help',
    );
  });
  const values = new Map(Object.entries(document).map(([key, value]) => [key.toLowerCase(), value]));
  if (!values.has('coordinator_name') && ['proxy_addr', 'proto_type', 'jodis_addr'].some((key) => values.has(key))) {
    throw badConfig(`${fileName} is a proxy.toml, which does not say where the metadata is`, 'give the dashboard.toml');
  }
  if (![...values.keys()].some((key) => KNOWN_KEY.test(key))) {
    const hint = values.has('group') ? 'a cluster file goes to codis-admin plan FILE or apply FILE' : undefined;
    throw badConfig(`${fileName} is not a dashboard.toml: it has neither coordinator_name nor product_name`, hint);
  }
  return values;
}

function parseMethod(text: string): ForwardMethod {
  return parseChoice(text, ['sync', 'semi-async'], 'the value');
}

function positive(value: number): number {
  if (value <= 0) throw new Error('the value must be more than 0');
  return value;
}

function badConfig(message: string, hint?: string): CodisError {
  return usage('bad-config', message, { hint });
}
