// Two runs side by side.

import { text } from "../format.js";
import { badge, empty, heading, runLink, section, table } from "../parts.js";
import { html } from "../vendor/lit-html.js";
import { charts, loadRun } from "./curves.js";
import { scores, summary } from "./run.js";

const side = (run, index) => html`
  <section class="card side side-${index}" aria-label=${run.run_id}>
    <header><h2>${runLink(run.run_id)} ${badge(run.status)}</h2><span class="muted small">${summary(run)}</span></header>
    <div class="tiles plain">${scores(run)}</div>
  </section>
`;

function differences(runs) {
  const names = [...new Set(runs.flatMap((run) => Object.keys(run.config)))];
  const differing = names.filter((name) => text(runs[0].config[name]) !== text(runs[1].config[name]));
  const columns = runs.map((run) => [run.run_id, (name) => text(run.config[name] ?? "–"), "third"]);
  return differing.length
    ? table([["Setting", (name) => name], ...columns], differing)
    : empty("None", "Both runs have the same settings.");
}

export const comparePage = {
  title: () => "Two runs",
  load: ({ parts }) => Promise.all(parts.slice(1).map(loadRun)),
  view: (runs) => html`
    ${heading("Two runs")}
    <div class="halves">${runs.map(side)}</div>
    ${charts(runs)} ${section("Settings that differ", differences(runs))}
  `,
};
