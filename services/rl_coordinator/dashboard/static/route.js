// All that a page shows is in the address, so any view can be shared. Pages reach the shell through events.

import { NoResponse, queryString } from "./api.js";

export function currentRoute() {
  const [where, ...query] = location.hash.replace(/^#\/?/, "").split("?");
  const decoded = (part) => new URLSearchParams(`part=${part}`).get("part"); // tolerates a stray %
  const parts = where.split("/").filter(Boolean).map(decoded);
  return { where, parts, query: Object.fromEntries(new URLSearchParams(query.join("?"))) };
}

export const link = (parts, query = {}) => `#/${parts.map(encodeURIComponent).join("/")}${queryString(query)}`;

export function linkWith(changes) {
  const { parts, query } = currentRoute();
  return link(parts, { ...query, ...changes });
}

// For sliders and ticks, which the back button should not have to walk through.
export function replaceQuery(changes) {
  location.replace(linkWith(changes));
}

export function clampedInteger(text, lowest, highest, fallback) {
  const number = Number.parseInt(text, 10);
  return Math.min(Math.max(Number.isNaN(number) ? fallback : number, lowest), highest);
}

export const redraw = () => dispatchEvent(new Event("redraw"));

// Says what was done, and loads the page anew.
export function announce(message, tone = "good") {
  dispatchEvent(new CustomEvent("done", { detail: { message, tone } }));
}

// `state` holds `busy` and `error` for the form's view, and `unsure` if the request may have had its effect.
export const submitHandler = (state, work) => async (event) => {
  event.preventDefault();
  if (state.busy) return;
  Object.assign(state, { busy: true, error: null });
  redraw();
  try {
    await work(new FormData(event.target));
  } catch (error) {
    state.error = error.message;
    state.unsure = error instanceof NoResponse;
  }
  state.busy = false;
  redraw();
};

// `work` resolves to the message to announce.
export const confirmHandler = (question, work) => async () => {
  if (confirm(question)) await work().then(announce, (error) => announce(error.message, "bad"));
};

// A request that names its own id can be sent again after a lost reply.
export function randomId(prefix) {
  const bytes = [...crypto.getRandomValues(new Uint8Array(6))];
  return `${prefix}-${bytes.map((byte) => byte.toString(16).padStart(2, "0")).join("")}`;
}
