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

function settingsOf({ config, task_versions: versions }) {
  const settings = { ...config };
  for (const [name, version] of Object.entries(versions)) {
    settings[`the tasks of ${name}`] = `upload ${version.slice(0, 8)}`;
  }
  return settings;
}

function differences(runs) {
  const settings = runs.map(settingsOf);
  const names = [...new Set(settings.flatMap(Object.keys))];
  const differing = names.filter((name) => text(settings[0][name]) !== text(settings[1][name]));
  const columns = runs.map((run, index) => [run.run_id, (name) => text(settings[index][name] ?? "–"), "third"]);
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
