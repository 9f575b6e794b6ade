// Calls to the REST API. Paths are relative, so the dashboard also works under a proxy's prefix.

const KEY_NAME = "ckptforge.key";
const TIMEOUT_MS = 20_000;
let clockOffset = 0;

export const apiKey = {
  get: () => sessionStorage.getItem(KEY_NAME) ?? localStorage.getItem(KEY_NAME),
  set: (key, remember) => (remember ? localStorage : sessionStorage).setItem(KEY_NAME, key),
  forget: () => [sessionStorage, localStorage].forEach((storage) => storage.removeItem(KEY_NAME)),
};

/** For the shell to fill in. `onOutage` gets a reason, or null once the service answers again. */
export const connection = { onUnauthorized() {}, onOutage() {} };

export class Problem extends Error {
  constructor({ status, code, detail, errors }) {
    super(detail);
    Object.assign(this, { status, code, faults: errors ?? [] });
  }

  /** It is not about what was asked, and ends when the service is back. */
  get isOutage() {
    return ["unreachable", "unavailable"].includes(this.code);
  }
}

async function send(path, { headers, ...options }) {
  const key = apiKey.get();
  let reply, text;
  try {
    reply = await fetch(path, {
      ...options,
      headers: { ...headers, ...(key && { Authorization: `Bearer ${key}` }) },
      cache: "no-store",
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    text = await reply.text();
  } catch {
    throw new Problem({ code: "unreachable", detail: "The service is out of reach." });
  }
  clockOffset = Date.parse(reply.headers.get("Date")) - Date.now() || 0;
  if (reply.ok || reply.status === 304) return { status: reply.status, tag: reply.headers.get("ETag"), text };
  const hasNewerKey = ![key, null].includes(apiKey.get());
  if (reply.status === 401 && !hasNewerKey) connection.onUnauthorized();
  const isOurs = reply.headers.get("Content-Type")?.startsWith("application/problem+json");
  const fromProxy = {
    status: reply.status,
    code: "unreachable",
    detail: `The service is out of reach (${reply.status}).`,
  };
  throw new Problem(isOurs ? JSON.parse(text) : fromProxy);
}

/** With `known`, a Map that the caller keeps, the service sends a body only when it has changed. */
export async function get(path, { known, parse = JSON.parse } = {}) {
  const last = known?.get(path);
  const reply = await send(path, { headers: last?.tag && { "If-None-Match": last.tag } });
  if (reply.status === 304) return last.value;
  const value = parse(reply.text);
  known?.set(path, { tag: reply.tag, value });
  return value;
}

export async function post(path, { body, headers, parse = JSON.parse } = {}) {
  return parse((await send(path, { method: "POST", body, headers })).text);
}

export const remove = (path) => send(path, { method: "DELETE" });

/** A header under which repeating a call, after a lost reply or a double click, makes one job. */
export const idempotency = () => ({ "Idempotency-Key": crypto.getRandomValues(new Uint32Array(4)).join("-") });

/** By the service's clock, since the user's may be minutes off. */
export const secondsSince = (time) => (Date.now() + clockOffset - new Date(time)) / 1000;
