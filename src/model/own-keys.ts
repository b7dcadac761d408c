/** The few keys that this tool keeps on servers for itself. No copy, count or comparison takes them for a user's. */
export const OWN_KEY_PREFIX = 'codis-admin:';

/** The record of the settings that write feeds have changed on a server. */
export const SETTINGS_KEY = `${OWN_KEY_PREFIX}feed:settings`;

const OWN_NAMES = ['probe:', 'receipt:', 'cutover:', 'feed:'].map((kind) => Buffer.from(OWN_KEY_PREFIX + kind));

export function isOwnKey(key: Buffer): boolean {
  return key[0] === OWN_KEY_PREFIX.charCodeAt(0) && OWN_NAMES.some((name) => name.equals(key.subarray(0, name.length)));
}

export function isReceiptKey(key: Buffer): boolean {
  return key.toString('latin1').startsWith(`${OWN_KEY_PREFIX}receipt:`);
}
