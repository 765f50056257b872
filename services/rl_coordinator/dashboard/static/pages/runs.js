// The list of runs, from which two are picked to compare.

import { get, getCached, path } from "../api.js";
import {
  badge,
  empty,
  heading,
  namedChange,
  PAGE_SIZE,
  paged,
  runLink,
  section,
  tabs,
  timeAgo,
  when,
} from "../parts.js";
import { currentRoute, link, replaceQuery } from "../route.js";
import { live } from "../vendor/directives/live.js";
import { html } from "../vendor/lit-html.js";

const STATES = ["pending", "running", "completed", "failed", "cancelled"];

export const progress = (run) =>
  when(
    run.total_epochs,
    () =>
      html`<span class="progress"
        ><progress aria-hidden="true" max=${run.total_epochs} value=${run.current_epoch}></progress
        >${run.current_epoch}/${run.total_epochs}</span
      >`,
  );

export const RUN_COLUMNS = [
  ["Run", (run) => runLink(run.run_id), "name"],
  ["Status", (run) => badge(run.status)],
  ["Environment", (run) => run.environment, "name"],
  ["Model", (run) => run.base_model?.split("/").at(-1), "name"],
  ["Algorithm", (run) => run.config.algorithm],
  ["Steps", progress],
  ["Score", (run) => namedChange(run.metric, run.baseline_score, run.score), "numeric"],
  ["Asked", (run) => timeAgo(run.created_at), "numeric"],
];

export const NO_RUNS = empty(
  "No runs yet",
  html`<a href="#/start">Start one here</a>, publish an event, or use the command line:`,
  "evomesh train fetch",
);

const pickedIn = (query) => query.pick?.split(",") ?? [];

// From the address, which is ahead of the page while that loads.
const toggle = (id) => () => {
  const picked = pickedIn(currentRoute().query);
  const toggled = picked.includes(id) ? picked.filter((other) => other !== id) : [...picked, id].slice(-2);
  replaceQuery({ pick: toggled.join(",") });
};

function checkbox({ run_id: id }) {
  const isPicked = pickedIn(currentRoute().query).includes(id);
  return html`<input type="checkbox" aria-label="Compare ${id}" .checked=${live(isPicked)} @change=${toggle(id)} />`;
}

function noRuns({ status, replay }) {
  if (status) return empty(`No run is ${status}`, "Choose another status above.");
  return replay ? empty("No run came of it", "Not every event starts one.") : NO_RUNS;
}

function view({ jobs }, { query }) {
  const picked = pickedIn(query);
  const compare =
    picked.length === 2
      ? html`<a class="button primary" href=${link(["runs", ...picked])}>Compare the two</a>`
      : html`<span class="muted">Tick two runs to compare them.</span>`;
  const elsewhere = picked.filter((id) => !jobs.slice(0, PAGE_SIZE).some((run) => run.run_id === id));
  const tick = (id) => html`<label class="picked">${checkbox({ run_id: id })} ${id}</label>`;
  const title = query.replay ? "Of a replayed event" : "Newest first";
  const filter = tabs("Status", "status", [["", "all"], ...STATES.map((state) => [state, state])], { before: null });
  return html`
    ${heading("Runs", "A run tests a model, trains it, and tests it again on the same held-out tasks.", [...elsewhere.map(tick), compare])}
    ${section(title, paged([["Compare", checkbox], ...RUN_COLUMNS], jobs, noRuns(query)), filter)}
  `;
}

export const runsPage = {
  title: () => "Runs",
  async load({ query: { status, before, replay } }) {
    const { correlation_id } = replay ? await getCached(path`events/rejected/${replay}`) : {};
    return get("agentgym/train/jobs", { status, before, correlation_id, limit: PAGE_SIZE + 1 });
  },
  view,
};
