// A run's batches as curves, for one run or for two.

import { get, path } from "../api.js";
import "../chart.js";
import { number, percent } from "../format.js";
import { folded, table } from "../parts.js";
import { html } from "../vendor/lit-html.js";

const COLOURS = ["--accent", "--second"];
const ofSteps = (metric) => (batch) => (batch.kind === "step" ? batch.metrics[metric] : null);
const TESTED_ON = {
  test: "Test tasks at both ends, validation tasks between.",
  validation: "On validation tasks.",
  train: "On training tasks.",
};
const imitates = ({ config }) => config.algorithm === "sft" || config.warm_start > 0;
const plays = ({ config }) => !["sft", "baseline"].includes(config.algorithm);
const hasKl = ({ config }) =>
  config.kl_coef > 0 ||
  (plays({ config }) && config.algorithm !== "apo" && config.tune === "lora" && config.validate_every);

export const successTitle = (run) => (run.config.eval_split === "train" ? "Success" : "Held-out success");

// Only those that one of the runs can fill.
const curvesOf = (runs) =>
  [
    {
      title: successTitle(runs[0]),
      about: TESTED_ON[runs[0].config.eval_split],
      read: (batch) => batch.metrics[batch.kind === "step" ? "validation_success_rate" : "success_rate"],
      format: percent,
      highest: 1,
      applies: () => true,
    },
    { title: "Reward", about: "The mean of each step's episodes.", read: ofSteps("mean_reward"), applies: plays },
    { title: "KL", about: "How far the model has moved from its start.", read: ofSteps("kl"), applies: hasKl },
    { title: "Entropy", about: "How unsure the model is of each token.", read: ofSteps("entropy"), applies: plays },
    {
      title: "Imitation loss",
      about: "In the steps that imitate solutions.",
      read: (batch) => (batch.metrics.mean_reward == null ? batch.metrics.loss : null),
      applies: imitates,
    },
  ].filter((curve) => runs.some(curve.applies));

export async function loadRun(id) {
  const run = await get(path`agentgym/train/status/${id}`);
  return { ...run, ...(await get(path`internal/dashboard/runs/${id}/curves`)) };
}

function chart({ title, about, read, format = number, highest }, runs) {
  const lines = runs.map((run, index) => ({
    label: runs.length > 1 ? run.run_id : title,
    colour: COLOURS[index],
    points: run.batches.map((batch) => [batch.step, read(batch)]).filter(([, value]) => value != null),
  }));
  const drawn = lines.filter((line) => line.points.length);
  const said = drawn.map(({ label, points }) => `${label} from ${format(points[0][1])} to ${format(points.at(-1)[1])}`);
  const plot = { lines, format, highest, steps: Math.max(...runs.map((run) => run.total_epochs)) };
  return html`
    <section class="card chart" aria-label=${title}>
      <header><h2>${title}</h2><span class="muted small">${about}</span></header>
      ${
        drawn.length
          ? html`<line-chart role="img" aria-label=${said.join("; ")} .plot=${plot}></line-chart>`
          : html`<p class="muted blank">No point has been measured.</p>`
      }
    </section>
  `;
}

export const charts = (runs) => html`<div class="charts">${curvesOf(runs).map((curve) => chart(curve, runs))}</div>`;

export function curvesTable(run) {
  const kinds = { baseline: "test before", final: "test after" };
  const columns = curvesOf([run]).map(({ title, read, format = number }) => [
    title,
    (batch) => format(read(batch)),
    "numeric",
  ]);
  return folded(
    "The curves as a table",
    table([["Step", (one) => kinds[one.kind] ?? one.step], ...columns], run.batches),
  );
}
