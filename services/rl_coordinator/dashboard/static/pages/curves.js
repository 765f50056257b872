// A run's batches as curves, for one run or for two.

import { get, getCached, path } from "../api.js";
import "../chart.js";
import { METRICS, number, percent } from "../format.js";
import { folded, table } from "../parts.js";
import { html } from "../vendor/lit-html.js";

const COLOURS = ["--accent", "--second"];
const ofSteps = (metric) => (batch) => (batch.kind === "step" ? batch.metrics[metric] : null);
// The teacher's test is of another model.
const ofTests = (metric) => (batch) => (["step", "teacher"].includes(batch.kind) ? null : batch.metrics[metric]);
const TESTED_ON = { test: "test tasks", validation: "validation tasks", train: "training tasks" };
export const isOffline = ({ config }) => ["sft", "dpo", "kto", "feedback"].includes(config.algorithm);
const comparesReplies = ({ config }) => ["dpo", "kto"].includes(config.algorithm);
const imitates = ({ config }) => config.algorithm === "sft" || config.warm_start > 0;
const plays = ({ config }) => config.algorithm && config.algorithm !== "baseline" && !isOffline({ config });
// Ranks within a group always have the same mean.
const isRanked = ({ config }) => config.judge && !config.reward_weights && config.algorithm !== "apo";
const hasKl = ({ config }) =>
  config.kl_coef > 0 ||
  (plays({ config }) && config.algorithm !== "apo" && config.tune === "lora" && config.validate_every);
const leavesRepliesUnfinished = (run) => run.batches.some((batch) => batch.metrics.unfinished_reply_rate > 0);

export function scoreTitle({ config, metric }) {
  const heldOut = { success_rate: "Held-out success", mean_reward: "Held-out mean reward" }[metric];
  return (config.eval_split !== "train" && heldOut) || METRICS[metric].title;
}

function captionOf(metric, runs) {
  const places = runs.map(({ config }) => TESTED_ON[config.eval_split]);
  if (new Set(places).size === 1) return { title: scoreTitle(runs[0]), about: `Full dots are on ${places[0]}.` };
  const each = runs.map((run, index) => `${places[index]} for ${run.run_id}`);
  return { title: METRICS[metric].title, about: `Full dots are on ${each.join(", and on ")}.` };
}

// The final test is of the best checkpoint, so it is drawn at that step.
const stepOf = (batch, run) => (batch.kind === "final" ? (run.best_step ?? batch.step) : batch.step);

// Only the curves that one of the runs can fill. A curve has one or two series. `dots` are not joined by a line.
const curvesOf = (runs) =>
  [
    ...Object.keys(METRICS).map((metric) => ({
      ...captionOf(metric, runs.filter((run) => run.metric === metric)),
      series: [
        { name: "Validation", read: ofSteps(`validation_${metric}`) },
        { name: "Test", read: ofTests(METRICS[metric].inTest), dots: true },
      ],
      format: METRICS[metric].format,
      highest: METRICS[metric].highest,
      applies: (run) => run.metric === metric,
    })),
    {
      title: "Reward",
      about: "The mean of each step's episodes.",
      series: [{ name: "Reward", read: ofSteps("mean_reward") }],
      applies: (run) => plays(run) && !isRanked(run),
    },
    {
      title: "Judge's score",
      about: "The mean of each step's episodes, out of 10.",
      series: [{ name: "Judge's score", read: ofSteps("judge_score") }],
      highest: 10,
      applies: (run) => plays(run) && run.config.judge && run.config.algorithm !== "distill",
    },
    {
      title: "Distance from the teacher",
      about: "The reverse KL, for each token.",
      series: [{ name: "KL from the teacher", read: ofSteps("teacher_kl") }],
      applies: ({ config }) => config.algorithm === "distill",
    },
    {
      title: "Preference loss",
      about: "On each step's pairs or ratings.",
      series: [{ name: "Preference loss", read: ofSteps("loss") }],
      applies: comparesReplies,
    },
    {
      title: "KL",
      about: "How far the model has moved from its start.",
      series: [{ name: "KL", read: ofSteps("kl") }],
      applies: hasKl,
    },
    {
      title: "Entropy",
      about: "How unsure the model is of each token.",
      series: [{ name: "Entropy", read: ofSteps("entropy") }],
      applies: plays,
    },
    {
      title: "Imitation loss",
      about: "In the steps that imitate.",
      series: [
        { name: "Training loss", read: (batch) => (batch.metrics.mean_reward == null ? batch.metrics.loss : null) },
        { name: "Validation loss", read: ofSteps("validation_loss") },
      ],
      applies: imitates,
    },
    {
      title: "Unfinished replies",
      about: "Cut off, or with reasoning that never closed.",
      series: [
        { name: "Unfinished in training", read: ofSteps("unfinished_reply_rate") },
        { name: "Unfinished in the test", read: ofTests("unfinished_reply_rate"), dots: true },
      ],
      format: percent,
      highest: 1,
      applies: leavesRepliesUnfinished,
    },
  ].filter((curve) => runs.some(curve.applies));

// The publisher has a verdict only for what it publishes, and only while it answers.
async function loadGate(run) {
  const published = run.publication?.event?.gate;
  if (published || run.status !== "completed" || run.config.algorithm === "baseline") return { gate: published };
  if (run.config.eval_split !== "test") return { noGate: "It was not tested on the test tasks." };
  return getCached(path`agentgym/train/gate/${run.run_id}`).then(
    (gate) => ({ gate }),
    (error) => ({ noGate: error.message }),
  );
}

export async function loadRun(id) {
  const run = await get(path`agentgym/train/status/${id}`);
  return { ...run, ...(await loadGate(run)), ...(await get(path`internal/dashboard/runs/${id}/curves`)) };
}

// Two runs differ in colour. So do the two series of a single run.
function linesOf(series, runs) {
  const compared = runs.length > 1;
  const labelOf = (run, name) => {
    if (!compared) return name;
    return series.length > 1 ? `${run.run_id}: ${name}` : run.run_id;
  };
  const lines = runs.flatMap((run, runIndex) =>
    series.map(({ name, read, dots }, seriesIndex) => ({
      label: labelOf(run, name),
      colour: COLOURS[compared ? runIndex : seriesIndex],
      dashed: compared && seriesIndex > 0 && !dots,
      dots,
      points: run.batches.map((batch) => [stepOf(batch, run), read(batch)]).filter(([, value]) => value != null),
    })),
  );
  return lines.filter((line) => line.points.length);
}

const lastStep = (run) => (run.completed_at ? run.current_epoch : (run.total_epochs ?? run.current_epoch));

function chart({ title, about, series, format = number, highest }, runs) {
  const lines = linesOf(series, runs);
  const describe = ({ label, points }) => `${label} from ${format(points[0][1])} to ${format(points.at(-1)[1])}`;
  const best = runs.length === 1 ? runs[0].best_step : null;
  const plot = { lines, format, highest, best, steps: Math.max(...runs.map(lastStep)) };
  return html`
    <section class="card chart" aria-label=${title}>
      <header><h2>${title}</h2><span class="muted small">${about}</span></header>
      ${
        lines.length
          ? html`<line-chart role="img" aria-label=${lines.map(describe).join("; ")} .plot=${plot}></line-chart>`
          : html`<p class="muted blank">No point has been measured.</p>`
      }
    </section>
  `;
}

export const charts = (runs) => html`<div class="charts">${curvesOf(runs).map((curve) => chart(curve, runs))}</div>`;

export function curvesTable(run) {
  const kinds = { baseline: "test before", warm_start: "test after imitation", final: "test after" };
  const step = (batch) => kinds[batch.kind] ?? (batch.step === run.best_step ? `${batch.step} (best)` : batch.step);
  const columns = curvesOf([run]).flatMap(({ series, format = number }) =>
    series.map(({ name, read }) => [name, (batch) => format(read(batch)), "numeric"]),
  );
  const rows = run.batches.filter((batch) => batch.kind !== "teacher");
  return folded("The curves as a table", table([["Step", step], ...columns], rows));
}
