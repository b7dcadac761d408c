/**
 * The test harness. Whatever a test file starts is ended after its last test, so stopping things is optional.
 *
 *     const cluster = await startCluster({ servers: 'redis', proxies: 2 });
 *     await loadMixedKeys(cluster.proxies[0], 5000);
 *     const before = await snapshot(cluster);
 *     const traffic = startTraffic(cluster.proxies);
 *     succeeded(await cluster.cli('slot-migrate', '--slots', '0-511', '--target', 2));
 *     expect(await traffic.stop()).toMatchObject({ wrong: [], errors: [] });
 *     await expectKeysInPlace(cluster, before);
 */
export { onCleanup, stopAll, tempDir, withOwnCleanup } from './cleanup.js';
export * from './cli.js';
export * from './cluster.js';
export * from './codis.js';
export * from './coordinators.js';
export * from './daemon.js';
export * from './keys.js';
export * from './ports.js';
export * from './programs.js';
export * from './relay.js';
export * from './restart-program.js';
export * from './serve.js';
export * from './servers.js';
export * from './traffic.js';
export * from './wait.js';
export { connectRedis, httpCall } from './wire.js';
