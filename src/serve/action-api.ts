/** The requests by which the page signs in and acts. They exist only under `--token-file`. */
import type { HttpBindings } from '@hono/node-server';
import { Hono } from 'hono';
import type { Context } from 'hono';
import type { ContentfulStatusCode } from 'hono/utils/http-status';
import * as v from 'valibot';
import type { ErrorCode } from '../model/error-codes.js';
import { CodisError, usage } from '../model/errors.js';
import type { Settings } from '../model/settings.js';
import { ACTION_NAMES } from './action-lines.js';
import type { Actions } from './actions.js';
import { actionError } from './hints.js';
import type { Routes } from './listener.js';
import type { SignIn } from './sign-in.js';

type Call = Context<{ Bindings: HttpBindings }>;

const SIGN_IN = v.strictObject({ token: v.string() });
const PREVIEW = v.strictObject({ action: v.picklist(ACTION_NAMES), values: v.record(v.string(), v.string()) });
const CONFIRMATION = v.strictObject({ preview: v.string(), reason: v.string() });

/** A forecast measures every source, which can take longer than a connection may otherwise stay silent. */
const PREVIEW_TIMEOUT_MS = 300_000;

const STATUSES: Partial<Record<ErrorCode, ContentfulStatusCode>> = {
  'wrong-token': 401,
  'signed-out': 401,
  'insecure-connection': 403,
  'too-many-guesses': 429,
  'too-many-actions': 429,
};

export function actionRoutes(signIn: SignIn, actions: Actions, settings: Settings): Routes {
  const routes: Routes = new Hono();
  const clientOf = ({ env }: Call): string => signIn.requireSecure(env.incoming);

  /** Returns the name under which the history records the request. */
  function requireUser(call: Call): string {
    const client = clientOf(call);
    signIn.requireSession(call.env.incoming);
    return `page[${client}]`;
  }

  return (
    routes
      // The page asks this first, so that it never offers to send the token where it could be overheard.
      .get('/api/page/session', (call) => call.json({ client: clientOf(call) }))
      .post('/api/page/session', async (call) => {
        const client = clientOf(call);
        return call.json({ session: signIn.open(client, (await bodyOf(call, SIGN_IN)).token) });
      })
      .delete('/api/page/session', (call) => {
        clientOf(call);
        signIn.close(call.env.incoming);
        return call.json({});
      })
      .post('/api/page/previews', async (call) => {
        const user = requireUser(call);
        const { action, values } = await bodyOf(call, PREVIEW);
        signIn.refuseTokenIn(Object.values(values));
        call.env.incoming.socket.setTimeout(PREVIEW_TIMEOUT_MS);
        const answer = await actions.preview(action, values, { user, signal: call.req.raw.signal });
        return call.json(answer, 'error' in answer ? 409 : 200);
      })
      .post('/api/page/jobs', async (call) => {
        const user = requireUser(call);
        const { preview, reason } = await bodyOf(call, CONFIRMATION);
        signIn.refuseTokenIn([reason]);
        return call.json(actions.confirm(preview, reason, user), 202);
      })
      .get('/api/page/jobs', (call) => {
        requireUser(call);
        return call.json(actions.jobs);
      })
      .onError((cause, call) => {
        if (!(cause instanceof CodisError)) return call.text('Internal error.\n', 500);
        const error = actionError(cause, settings);
        return call.json({ error }, STATUSES[cause.code] ?? (cause.kind === 'usage' ? 400 : 409));
      })
  );
}

/** A form of another site cannot send this content type. The error quotes nothing, since the body may hold the token. */
async function bodyOf<Body>({ req }: Call, schema: v.GenericSchema<Body>): Promise<Body> {
  const isJson = /^application\/json\s*(;|$)/i.test(req.header('content-type') ?? '');
  const result = v.safeParse(schema, isJson ? await req.json<unknown>().catch(() => undefined) : undefined);
  if (result.success) return result.output;
  throw usage('bad-request', 'this is not a request that the page makes', { hint: 'reload the page' });
}
