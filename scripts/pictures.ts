/** Makes docs/images/ from the real product, on a throwaway cluster. */
import { chmodSync } from 'node:fs';
import { setTimeout } from 'node:timers/promises';
import { CLI_PATH, startBrowser, startServe, stopAll, tokenFile, waitFor } from '../test/support/index.js';
import { SLOTS_TO_MOVE, startShowcase } from './showcase.js';
import { drawScreen, Tmux } from './terminal-picture.js';

/** Long enough for the plots to have something to show. */
const WARM_UP_MS = 30_000;
const PATIENCE_MS = 300_000;
const TOKEN = 'only-for-the-pictures';

try {
  const cluster = await startShowcase('filesystem');
  const [serve, browser] = await Promise.all([startServe(cluster, '--token-file', tokenFile(TOKEN)), startBrowser()]);
  await setTimeout(WARM_UP_MS);

  chmodSync(CLI_PATH, 0o755);
  const terminal = new Tmux(cluster.env);
  terminal.type('codis-admin status');
  await waitFor(() => /\n.+\n\$$/s.test(terminal.screen()));
  terminal.type(`codis-admin slot-migrate --slots ${SLOTS_TO_MOVE} --target 4 --rate 200 --batch 16`);
  await waitFor(async () => (await serve.ask('/api/page/view')).json.cluster.status.move.slotsDone >= 86, PATIENCE_MS);
  const screen = await waitFor(() => (terminal.screen().includes('left') ? terminal.screen() : undefined));

  const page = await browser.newPage({ viewport: { width: 1280, height: 1120 } });
  await page.goto(serve.url);
  await page.getByRole('button', { name: 'Sign in' }).click();
  await page.getByLabel('Token').fill(TOKEN);
  await page.keyboard.press('Enter');
  await page.getByRole('button', { name: 'Sign out' }).waitFor();
  await page.getByLabel('Where does a key live?').fill('user:42');
  await page.getByText('Slot 390', { exact: true }).waitFor();
  await page.getByRole('heading', { name: /^Healthy/ }).click();
  await page.screenshot({ path: 'docs/images/page.png' });
  await drawScreen(browser, screen, 'docs/images/move.png');
} finally {
  await stopAll();
}
