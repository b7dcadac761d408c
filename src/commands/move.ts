import type { CliCommand } from './command.js';

export function define(command: CliCommand): void {
  command.description('Not built yet.');
}
