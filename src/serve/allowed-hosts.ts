/** The hosts that may ask for a change. The product's password is only ever used on these. */
import { BlockList, isIP } from 'node:net';
import type { Socket } from 'node:net';
import { resolveAddress } from '../clients/resolve.js';
import { parseAddress } from '../model/address.js';
import { usage } from '../model/errors.js';
import type { Proxy } from '../model/topology.js';

export interface Network {
  readonly ip: string;
  readonly prefix: number;
}

const LOOPBACK: readonly Network[] = [
  { ip: '127.0.0.0', prefix: 8 },
  { ip: '::1', prefix: 128 },
];

/** Reads `10.0.0.0/24`, or one IP address. */
export function parseNetwork(text: string, flag = '--allow'): Network {
  const [, ip = '', prefix] = /^([^/%]+)(?:\/(\d{1,3}))?$/.exec(text.trim()) ?? [];
  const network = { ip, prefix: prefix === undefined ? bitsOf(ip) : Number(prefix) };
  if (isIP(ip) !== 0 && network.prefix <= bitsOf(ip)) return network;
  throw usage('bad-network', `${flag} takes an IP address or a network`, { hint: `for example: ${flag} 10.0.0.0/24` });
}

export function isLoopbackIp(ip: string): boolean {
  return contains(LOOPBACK, ip);
}

/** The IP address of the other end. IPv4 is in its own form, even on a socket that takes both kinds. */
export function peerOf(socket: Socket): string {
  return socket.remoteAddress?.replace(/^::ffff:(?=\d+\.)/, '') ?? '';
}

export class AllowedHosts {
  /** With no network given: loopback, and the hosts of the proxies that are registered at the time. */
  constructor(
    private readonly networks: readonly Network[],
    private readonly registered: () => readonly Proxy[],
    private readonly timeoutMs: number,
  ) {}

  async hasIp(ip: string): Promise<boolean> {
    return contains(await this.currentNetworks(), ip);
  }

  /** A name counts only if every address that it has is allowed, since a connection may use any of them. */
  async hasAddress(address: string): Promise<boolean> {
    const [ips, networks] = await Promise.all([this.ipsOf(address), this.currentNetworks()]);
    return ips.length > 0 && ips.every((ip) => contains(networks, ip));
  }

  private async currentNetworks(): Promise<readonly Network[]> {
    if (this.networks.length > 0) return this.networks;
    const ips = await Promise.all(this.registered().map((proxy) => this.ipsOf(proxy.admin_addr)));
    return [...LOOPBACK, ...ips.flat().map((ip) => ({ ip, prefix: bitsOf(ip) }))];
  }

  /** Empty if the text is not an address, or does not resolve. */
  private async ipsOf(address: string): Promise<string[]> {
    const spellings = await resolveAddress(address, this.timeoutMs).catch(() => []);
    return spellings.map((spelling) => parseAddress(spelling).host);
  }
}

export function contains(networks: readonly Network[], ip: string): boolean {
  const list = new BlockList();
  for (const network of networks) list.addSubnet(network.ip, network.prefix, familyOf(network.ip));
  return list.check(ip, familyOf(ip));
}

function familyOf(ip: string): 'ipv4' | 'ipv6' {
  return isIP(ip) === 6 ? 'ipv6' : 'ipv4';
}

function bitsOf(ip: string): number {
  return familyOf(ip) === 'ipv6' ? 128 : 32;
}
