// All that a page shows is in the address, so any view can be shared. Pages reach the shell through events.

import { NoAnswer, queryString } from "./api.js";

export function currentRoute() {
  const [where, ...query] = location.hash.replace(/^#\/?/, "").split("?");
  const decoded = (part) => new URLSearchParams(`part=${part}`).get("part"); // it bears a stray %
  const parts = where.split("/").filter(Boolean).map(decoded);
  return { where, parts, query: Object.fromEntries(new URLSearchParams(query.join("?"))) };
}

export const link = (parts, query = {}) => `#/${parts.map(encodeURIComponent).join("/")}${queryString(query)}`;

export function linkWith(changes) {
  const { parts, query } = currentRoute();
  return link(parts, { ...query, ...changes });
}

// For sliders and ticks, which the back button should not have to walk through.
export function adjust(changes) {
  location.replace(linkWith(changes));
}

export function whole(text, lowest, highest, otherwise) {
  const number = Number.parseInt(text, 10);
  return Math.min(Math.max(Number.isNaN(number) ? otherwise : number, lowest), highest);
}

export const redraw = () => dispatchEvent(new Event("redraw"));

// Says what was done, and loads the page anew.
export const announce = (words, tone = "good") => dispatchEvent(new CustomEvent("done", { detail: { words, tone } }));

// A form's handler. `state` holds `busy`, `error` and `unsure` for its view.
export const submitting = (state, work) => async (event) => {
  event.preventDefault();
  if (state.busy) return;
  Object.assign(state, { busy: true, error: null });
  redraw();
  try {
    await work(new FormData(event.target));
  } catch (error) {
    state.error = error.message;
    state.unsure = error instanceof NoAnswer;
  }
  state.busy = false;
  redraw();
};

export const confirming = (question, work) => async () => {
  if (confirm(question)) await work().then(announce, (error) => announce(error.message, "bad"));
};
