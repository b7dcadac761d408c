const CR = 0x0d;
const LF = 0x0a;
const DOLLAR = 0x24;
const ZERO = 0x30;
/** A sign, ten digits, and two line ends. */
const MOST_FRAME_BYTES = 15;

/** A command as it goes on the wire. ioredis makes three strings for each name, which costs more than the server's work. */
export function encodeCommand(args: readonly (string | number | Buffer)[]): Buffer {
  const parts = args.map((arg) => (typeof arg === 'object' ? arg : Buffer.from(String(arg))));
  const bytes = Buffer.allocUnsafe(
    parts.reduce((size, part) => size + part.length + MOST_FRAME_BYTES, MOST_FRAME_BYTES),
  );
  let at = bytes.write(`*${parts.length}\r\n`);
  for (const part of parts) {
    bytes[at++] = DOLLAR;
    let unit = 1;
    while (unit * 10 <= part.length) unit *= 10;
    for (; unit >= 1; unit /= 10) bytes[at++] = ZERO + (Math.floor(part.length / unit) % 10);
    bytes[at++] = CR;
    bytes[at++] = LF;
    bytes.set(part, at);
    at += part.length;
    bytes[at++] = CR;
    bytes[at++] = LF;
  }
  return bytes.subarray(0, at);
}
