/** The few keys that this tool keeps on servers for itself. No copy, count or comparison takes them for a user's. */
export const OWN_KEY_PREFIX = 'codis-admin:';

/** The record of the settings that write feeds have changed on a server. */
export const SETTINGS_KEY = `${OWN_KEY_PREFIX}feed:settings`;

/** The first line of each of this tool's scripts. */
export const OWN_SCRIPT = '-- codis-admin';
export const OWN_SCRIPT_CHANNEL = `${OWN_KEY_PREFIX}script`;
/** The start of one that writes. Replicas get its writes and not its text, so a feed knows it by the message. */
export const OWN_WRITING_SCRIPT = `${OWN_SCRIPT}
redis.replicate_commands()
redis.pcall('PUBLISH', '${OWN_SCRIPT_CHANNEL}', '')`;

const OWN_NAMES = ['probe:', 'receipt:', 'cutover:', 'feed:'].map((kind) => Buffer.from(OWN_KEY_PREFIX + kind));

export function isOwnKey(key: Buffer): boolean {
  return key[0] === OWN_KEY_PREFIX.charCodeAt(0) && OWN_NAMES.some((name) => name.equals(key.subarray(0, name.length)));
}

export function isReceiptKey(key: Buffer): boolean {
  return key.toString('latin1').startsWith(`${OWN_KEY_PREFIX}receipt:`);
}
