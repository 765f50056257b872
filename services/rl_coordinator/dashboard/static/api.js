// The coordinator's routes. Paths are relative, so that a proxy may serve the mesh under a prefix.

const TOKEN_KEY = "evomesh.token";
const MAX_CACHED = 12;
const cache = new Map();

// A browser that forbids storage keeps the token until the page is left.
function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}

let token = withStorage((storage) => storage.getItem(TOKEN_KEY));

export const hasToken = () => Boolean(token);

export function setToken(value) {
  token = value;
  cache.clear();
  withStorage((storage) => (value ? storage.setItem(TOKEN_KEY, value) : storage.removeItem(TOKEN_KEY)));
}

// Signing out in one tab signs out all.
addEventListener("storage", ({ key, newValue }) => {
  if ((key === TOKEN_KEY || key === null) && newValue !== token) {
    token = newValue;
    location.reload();
  }
});

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

// The request may have had its effect.
export class NoResponse extends ApiError {
  constructor() {
    super("The coordinator does not answer.", 503);
  }
}

export function queryString(values) {
  const given = Object.entries(values).filter(([, value]) => value != null && value !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

// A tag for paths: each value in one stays a single segment.
export const path = (texts, ...values) => String.raw({ raw: texts }, ...values.map(encodeURIComponent));

export async function send(method, url, body, signal) {
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(url, { method, body, headers, signal, cache: "no-store" }).catch(() => {
    throw new NoResponse();
  });
  const reply = await response.json().catch(() => null);
  if (response.ok && reply) return reply;
  const message = reply?.detail ?? reply?.error?.message; // the second is OpenAI's form
  throw new ApiError(message ?? `The coordinator answered with HTTP ${response.status}.`, response.status);
}

export const get = (url, query = {}) => send("GET", url + queryString(query), null, AbortSignal.timeout(60_000));
export const post = (url, body = {}) => send("POST", url, JSON.stringify(body));

// For what never changes, such as the episodes of a step. The least recently used reply is evicted.
export async function getCached(url, query = {}) {
  const key = url + queryString(query);
  const reply = cache.get(key) ?? (await get(key));
  cache.delete(key);
  cache.set(key, reply);
  if (cache.size > MAX_CACHED) cache.delete(cache.keys().next().value);
  return reply;
}
