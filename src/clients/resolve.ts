import { lookup } from 'node:dns/promises';
import { setTimeout } from 'node:timers/promises';
import { formatAddress, parseAddress, sameAddress } from '../model/address.js';

/** Every IP:PORT that an address resolves to; none when the name does not resolve in time. */
export async function resolveAddress(address: string, timeoutMs: number): Promise<string[]> {
  const { host, port } = parseAddress(address);
  const found = await Promise.race([lookup(host, { all: true }), setTimeout(timeoutMs, [], { ref: false })]).catch(
    () => [],
  );
  return found.map((ip) => formatAddress({ host: ip.address, port }));
}

/** Finds the candidate that `address` stands for: sentinels and replicas give an IP where the metadata has a name. */
export async function matchAddress(
  address: string,
  candidates: readonly string[],
  timeoutMs: number,
): Promise<string | undefined> {
  const spelledAlike = candidates.find((candidate) => sameAddress(candidate, address));
  if (spelledAlike !== undefined) return spelledAlike;
  const [wanted = [], ...resolved] = await Promise.all(
    [address, ...candidates].map((each) => resolveAddress(each, timeoutMs)),
  );
  return candidates.find((_, index) => resolved[index]?.some((ip) => wanted.includes(ip)));
}
