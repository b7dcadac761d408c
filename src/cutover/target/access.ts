/** Turns what the operator gave into the way to reach a target. */
import { createSecureContext } from 'node:tls';
import type { Context } from '../../clients/context.js';
import { messageOf, usage } from '../../model/errors.js';
import type { TargetAccess } from './node.js';
import { parseTargetUrl } from './url.js';

export interface TargetLogin {
  readonly url: string;
  /** `CODIS_CUTOVER_AUTH`. */
  readonly auth: string | undefined;
  readonly certificates: TargetAccess['certificates'];
}

export function targetAccess({ settings, report }: Context, product: string, login: TargetLogin): TargetAccess {
  const url = parseTargetUrl(login.url, login.auth);
  const { ca, cert, key } = login.certificates;
  if (!url.secure && (ca ?? cert ?? key) !== undefined) {
    throw usage('usage', 'the TLS options need a target that speaks TLS', { hint: `write rediss://${url.address}` });
  }
  if ((cert === undefined) !== (key === undefined)) {
    throw usage('usage', '--tls-cert and --tls-key go together', { hint: 'pass both, or neither' });
  }
  try {
    createSecureContext(login.certificates);
  } catch (error) {
    throw usage('bad-certificate', `the TLS files cannot be used: ${messageOf(error)}`, {
      hint: 'give them in PEM form, with no passphrase on the key',
    });
  }
  return { url, certificates: login.certificates, timeoutMs: settings.timeoutMs, product, report };
}
