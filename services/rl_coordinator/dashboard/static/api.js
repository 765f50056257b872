// The coordinator's routes. Paths are relative, so that a proxy may serve the mesh under a prefix.

const TOKEN = "evomesh.token";
const MOST_KEPT = 12;
const kept = new Map();

// A browser that forbids storage keeps the token until the page is left.
function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}

let token = withStorage((storage) => storage.getItem(TOKEN));

export const hasToken = () => Boolean(token);

export function setToken(value) {
  token = value;
  kept.clear();
  withStorage((storage) => (value ? storage.setItem(TOKEN, value) : storage.removeItem(TOKEN)));
}

// Signing out in one tab signs out all.
addEventListener("storage", ({ key, newValue }) => {
  if ((key === TOKEN || key === null) && newValue !== token) {
    token = newValue;
    location.reload();
  }
});

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

// The request may have had its effect.
export class NoAnswer extends Refusal {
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
    throw new NoAnswer();
  });
  const answer = await response.json().catch(() => null);
  if (response.ok && answer) return answer;
  throw new Refusal(answer?.detail ?? `The coordinator answered with HTTP ${response.status}.`, response.status);
}

export const get = (url, query = {}) => send("GET", url + queryString(query), null, AbortSignal.timeout(60_000));
export const post = (url, body = {}) => send("POST", url, JSON.stringify(body));

// For what never changes, such as the episodes of a step.
export async function getOnce(url, query = {}) {
  const key = url + queryString(query);
  const answer = kept.get(key) ?? (await get(key));
  kept.delete(key);
  kept.set(key, answer);
  if (kept.size > MOST_KEPT) kept.delete(kept.keys().next().value);
  return answer;
}
