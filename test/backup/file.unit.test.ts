import { mkdtempSync, readdirSync, readFileSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import { gunzipSync, gzipSync } from 'node:zlib';
import fc from 'fast-check';
import { afterAll, describe, expect, it } from 'vitest';
import type { Header } from '../../src/backup/file/format.js';
import { growingOutput, replacingOutput } from '../../src/backup/file/output.js';
import { CommandParser } from '../../src/backup/file/parser.js';
import { BackupFile } from '../../src/backup/file/reader.js';
import type { ReadOptions } from '../../src/backup/file/reader.js';
import { BackupWriter } from '../../src/backup/file/writer.js';
import { encodeCommand } from '../../src/clients/resp.js';
import type { KeyAsCommands } from '../../src/transfer/redis/command-reader.js';

const folder = mkdtempSync(join(tmpdir(), 'backup-file-'));
afterAll(() => rmSync(folder, { recursive: true }));
let files = 0;
const newPath = (): string => join(folder, `${++files}.gz`);
const { signal } = new AbortController();

const string = (name: string, value: string): KeyAsCommands => {
  const key = Buffer.from(name);
  return { key, type: 'string', commands: [['SET', key, Buffer.from(value)]], expireTime: 'never' };
};

async function writer(path: string, kind: Header['kind'] = 'backup'): Promise<BackupWriter> {
  const output = await (kind === 'backup' ? replacingOutput : growingOutput)(path);
  return new BackupWriter(output, { kind, product: 'orders', match: [], metadata: null });
}

async function fileOf(fill: (file: BackupWriter) => void): Promise<Buffer> {
  const path = newPath();
  const file = await writer(path);
  fill(file);
  await file.finish();
  return readFileSync(path);
}

/** The strings that count, as DATABASE/NAME=VALUE. */
async function read(bytes: Buffer, options: Partial<ReadOptions> = {}): Promise<string[]> {
  const file = await BackupFile.open('the file', Readable.from([bytes]), { signal, ...options });
  const found: string[] = [];
  try {
    for await (const records of file.records(true)) {
      for (const { database, key, commands } of records) {
        if (commands.length > 0) found.push(`${database}/${key}=${commands[0]?.words[2]}`);
      }
    }
    return found.sort();
  } finally {
    await file.close();
  }
}

describe('a backup file', () => {
  it('gives the last record of each key, also when they take several passes', async () => {
    const write = fc.tuple(fc.nat(1), fc.nat(30), fc.option(fc.string()));
    const property = fc.asyncProperty(
      fc.array(write, { maxLength: 120, size: 'max' }),
      fc.constantFrom(8, 1000),
      async (writes, maxChangedKeys) => {
        const model = new Map<string, string | null>();
        const bytes = await fileOf((file) => {
          for (const [database, name, value] of writes) {
            if (value === null) file.addRemovals(database, [Buffer.from(`k${name}`)]);
            else file.addKeys(database, [string(`k${name}`, value)]);
            model.set(`${database}/k${name}`, value);
          }
        });
        const expected = [...model].filter(([, value]) => value !== null).map(([name, value]) => `${name}=${value}`);
        expect(await read(bytes, { maxChangedKeys })).toEqual(expected.sort());
      },
    );
    await fc.assert(property, { seed: 1, numRuns: 20 });
  });

  it('is parsed alike wherever its chunks end', () => {
    const commands = fc.array(fc.array(fc.string({ maxLength: 20 }), { minLength: 1 }));
    const property = fc.property(commands, fc.integer({ min: 1, max: 40 }), (sent, size) => {
      const bytes = Buffer.concat(sent.map(encodeCommand));
      const found: string[][] = [];
      const parser = new CommandParser(true, (words) => found.push(words.map(String)));
      for (let at = 0; at < bytes.length; at += size) parser.read(bytes.subarray(at, at + size));
      expect([found, parser.commandStart, parser.isBetweenCommands]).toEqual([sent, bytes.length, true]);
    });
    fc.assert(property, { seed: 1 });
  });

  it('is refused when it is cut or changed anywhere', async () => {
    const bytes = await fileOf((file) => file.addKeys(0, [string('a', '1'), string('b', '2')]));
    const plain = gunzipSync(bytes);
    const damaged = [Buffer.concat([bytes, Buffer.from('more')]), Buffer.concat([bytes, bytes])];
    for (let at = 0; at < bytes.length; at += 7) damaged.push(bytes.subarray(0, at));
    for (let at = 0; at < plain.length; at += 7) damaged.push(gzipSync(plain.subarray(0, at)));
    damaged.push(gzipSync(Buffer.from(plain.toString().replace('$1\r\n2', '$1\r\n3'))));
    for (const each of damaged) await expect(read(each)).rejects.toMatchObject({ code: 'bad-backup' });
    expect(await read(gzipSync(plain))).toEqual(['0/a=1', '0/b=2']);
  });

  it.each([
    [['FLUSHALL', Buffer.from('a')], /command FLUSHALL/],
    [['EVAL', Buffer.from('return 1'), 0], /command EVAL/],
    [['FUNCTION', Buffer.from('FLUSH')], /FUNCTION command unlike/],
    [['FUNCTION', Buffer.from('DELETE'), 'x'.repeat(40)], /FUNCTION command unlike/],
    [['SADD', Buffer.from('other'), 'member'], /SADD command unlike/],
    [['SET', Buffer.from('a'), '1', 'GET'], /SET command unlike/],
    [['SET', Buffer.from('codis-admin:receipt:1'), '1'], /has the key/],
  ] as const)('is refused with %s in it, though its checksum is right', async (command, message) => {
    const bytes = await fileOf((file) => file.addKeys(0, [{ ...string('a', '1'), commands: [command] }]));
    await expect(read(bytes)).rejects.toThrow(message);
  });

  it.each(['*99999999999\r\n', '*3\r\n$3\r\nSET\r\n$1\r\na\r\n$99999999999\r\n'])(
    'is refused at once for %j',
    async (claim) => {
      const plain = gunzipSync(await fileOf(() => undefined));
      const header = plain.subarray(0, plain.lastIndexOf('*2\r\n'));
      await expect(read(gzipSync(Buffer.concat([header, Buffer.from(claim)])))).rejects.toThrow(/claims a size/);
    },
  );

  it('names a format that is newer', async () => {
    const header = encodeCommand(['ECHO', JSON.stringify({ format: 'codis-admin-backup', version: 2 })]);
    await expect(read(gzipSync(header))).rejects.toThrow(/format version 2/);
  });

  it('takes its name only when it is whole, and only its owner may read it', async () => {
    const path = join(mkdtempSync(join(folder, 'own-')), 'backup.gz');
    writeFileSync(path, 'earlier');
    const abandoned = await writer(path);
    abandoned.addKeys(0, [string('a', 'x'.repeat(2_000_000))]);
    await abandoned.abandon();
    expect([readFileSync(path, 'utf8'), readdirSync(join(path, '..'))]).toEqual(['earlier', ['backup.gz']]);
    await (await writer(path)).finish();
    expect(statSync(path).mode & 0o777).toBe(0o600);
  });
});

describe('the file of a deletion', () => {
  it('has all that was added before its last checkpoint, however the deletion ends', async () => {
    const path = newPath();
    const file = await writer(path, 'deletion');
    file.addKeys(0, [string('a', '1')]);
    await file.checkpoint();
    expect(await read(readFileSync(path))).toEqual(['0/a=1']);

    file.addKeys(0, [string('a', 'x'.repeat(8_000_000))]);
    await file.drain();
    const killed = readFileSync(path);
    await expect(read(killed)).rejects.toMatchObject({ hint: expect.stringContaining('--partial') });
    expect(await read(killed, { isPartial: true })).toEqual(['0/a=1']);
    expect(await read(killed.subarray(0, -100), { isPartial: true })).toEqual(['0/a=1']);

    await file.abandon();
    expect(await read(readFileSync(path))).toEqual(['0/a=1']);
    await expect(writer(path, 'deletion')).rejects.toMatchObject({ code: 'file-exists' });
  });
});
