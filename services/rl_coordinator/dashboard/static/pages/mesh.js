// The front page: the health of the mesh, and what it is doing.

import { get } from "../api.js";
import { count, number } from "../format.js";
import { badge, empty, heading, runLink, section, table, timeAgo, when } from "../parts.js";
import { link } from "../route.js";
import { html } from "../vendor/lit-html.js";
import { NO_RUNS, progress, RUN_COLUMNS } from "./runs.js";

const ROLES = {
  "evo-controller": "Decides when to train.",
  "rl-coordinator": "Keeps the runs and their episodes.",
  "hf-publisher": "Publishes what passes the gate.",
};

const service = (health) => html`
  <div class="tile">
    <div class="spread"><strong>${health.service}</strong>${badge(health.status)}</div>
    <p class="muted">${health.reason ?? ROLES[health.service]}</p>
  </div>
`;

function workers({ workers, runners }) {
  const columns = [
    ["Worker", (worker) => worker.name, "name"],
    ["Device", (worker) => worker.device || "–"],
    ["State", (worker) => badge(worker.run_id ? "busy" : "idle")],
    ["Run", (worker) => runLink(worker.run_id), "name"],
  ];
  const none = empty("No worker is connected", "Runs wait until one comes.", "evomesh serve worker");
  const aside = when(runners, () => html`<span class="muted">and ${count(runners, "runner")} of agents</span>`);
  return section("Workers", workers.length ? table(columns, workers) : none, aside);
}

function queue({ queue, counts }) {
  const columns = [
    ["Run", (run) => runLink(run.run_id), "name"],
    ["Doing", (run) => run.phase],
    ["Steps", progress],
    ["Asked", (run) => timeAgo(run.created_at)],
  ];
  const none = empty("Nothing waits", "A run stands here from its request to its end, the oldest first.");
  const aside = html`<span class="muted">${number(counts.running)} running, ${number(counts.pending)} waiting</span>`;
  return section("Queue", queue.length ? table(columns, queue) : none, aside);
}

function latest({ jobs, counts }) {
  const all = (status) => html`<a href=${link(["runs"], { status })}>${number(counts[status])} ${status}</a>`;
  return section("Latest runs", jobs.length ? table(RUN_COLUMNS, jobs) : NO_RUNS, ["completed", "failed"].map(all));
}

// Without its database the coordinator has no counts, and only the services' health is shown.
export const meshPage = {
  title: () => "Mesh",
  async load() {
    const mesh = await get("internal/dashboard/mesh");
    return mesh.counts ? { ...mesh, ...(await get("agentgym/train/jobs", { limit: 8 })) } : mesh;
  },
  view: (mesh) => html`
    ${heading("Mesh", `evomesh ${mesh.version}`)}
    <div class="tiles wide">${mesh.services.map(service)}</div>
    ${when(mesh.counts, () => html`<div class="halves">${queue(mesh)}${workers(mesh)}</div>${latest(mesh)}`)}
  `,
};
