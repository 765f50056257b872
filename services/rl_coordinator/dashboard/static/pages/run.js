// One run: its scores, its curves, why it came to nothing if it did, and its episodes.

import { getCached, path, post } from "../api.js";
import { count, duration, METRICS, number, percent, pValue, text } from "../format.js";
import {
  address,
  badge,
  callout,
  change,
  facts,
  folded,
  heading,
  populationLink,
  publicationBadge,
  raw,
  runLink,
  section,
  table,
  tile,
  verdict,
  when,
} from "../parts.js";
import { confirmHandler, link } from "../route.js";
import { html } from "../vendor/lit-html.js";
import { loadBatches, stepSection, testSection } from "./batches.js";
import { charts, curvesTable, loadRun, scoreTitle } from "./curves.js";
import { labelSections } from "./labels.js";
import { planTable } from "./plan.js";
import { wrongLink } from "./wrong.js";

// Settings that "Train further" does not carry over.
const FIRST_RUN_ONLY = [
  "base_model",
  "resume_run",
  "tasks_from",
  "warm_start",
  "seed",
  "population_id",
  "trigger_reason",
  "eval_split",
  "gate_level",
];

const isOver = (run) => !["pending", "running"].includes(run.status);

// Why there is no better model, in the mesh's own words.
function explanations(run) {
  const { publication, gate } = run;
  return [
    when(run.error_message, () => callout("bad", "The run failed.", run.error_message)),
    when(run.phase?.includes("."), () => callout("warn", "It can't start.", run.phase)),
    when(gate && !gate.passed, () => callout("warn", "The model did not pass the gate.", gate.reason)),
    when(publication?.status === "failed", () => callout("bad", "It is not published.", publication.reason)),
    run.warnings.map((warning) => callout("warn", "Warning.", warning)),
  ];
}

const trivialGuess = ({ trivial_success_rate: rate, trivial_guess: guess }) =>
  tile("Trivial guess", percent(rate), html`Always the commonest training answer, <code>${guess}</code>`);

function stepsNote(run) {
  const notes = [];
  const completed = run.status === "completed";
  if (run.phase) notes.push(run.phase.split(".")[0]);
  if (completed && run.current_epoch < run.total_epochs) notes.push("stopped early");
  if (run.best_step != null) {
    const name = run.best_step ? `step ${run.best_step}` : "the checkpoint that it resumed from";
    notes.push(`${name} ${completed ? "was the best, and is tested" : "is the best so far"}`);
  }
  return notes.join("; ") || count(run.episodes, "episode");
}

function teacherNote({ config, metric, result }) {
  const imitation = result.fitness_metrics.warm_start_score;
  return imitation == null ? config.teacher : `${config.teacher}; imitating it gave ${METRICS[metric].format(imitation)}`;
}

export function scores(run) {
  const fitness = run.result?.fitness_metrics;
  const { format, test } = METRICS[run.metric];
  const interval = run.score_low == null ? "" : `; 95% interval ${format(run.score_low)} to ${format(run.score_high)}`;
  const seconds = run.started_at && (new Date(run.completed_at ?? Date.now()) - new Date(run.started_at)) / 1000;
  const { gate } = run;
  const gateNote = gate ? `${test}, ${pValue(gate.p_value)}` : (run.noGate ?? "Only a better model is published.");
  const judgeTokens = fitness?.judge_tokens ?? run.metrics.total_judge_tokens;
  const taken = number(run.current_epoch);
  const steps = run.total_epochs == null ? (run.current_epoch ? taken : "–") : `${taken} of ${number(run.total_epochs)}`;
  return [
    tile(
      scoreTitle(run),
      change(run.metric, run.baseline_score, run.score),
      fitness ? `${count(fitness.eval_tasks, "task")}${interval}` : "Before and after training.",
    ),
    when(run.breakdown, () => trivialGuess(run.breakdown)),
    when(fitness?.teacher_score != null, () => tile("Teacher", format(fitness.teacher_score), teacherNote(run))),
    when(run.config.judge, () => tile("Judge's tokens", number(judgeTokens), `Judged by ${run.config.judge}`)),
    tile("Steps", steps, stepsNote(run)),
    tile("Time", run.started_at ? duration(seconds) : "–", run.device && `on ${run.device}, attempt ${run.attempt}`),
    when(fitness?.latency_seconds, () => tile("Latency", `${number(1000 * fitness.latency_seconds)} ms`, tokensNote(fitness))),
    when(run.config.algorithm !== "baseline", () => tile("Gate", gate ? verdict(gate) : "–", gateNote)),
  ];
}

const tokensNote = ({ prompt_tokens: read, completion_tokens: written }) =>
  `For one reply at a time.${read ? ` A task takes ${number(read)} tokens in and ${number(written)} out.` : ""}`;

function byEnvironment({ result, metric }) {
  const fitness = result?.fitness_metrics ?? {};
  const { before, after } = METRICS[metric];
  const names = Object.keys(fitness).flatMap((key) => (key.startsWith(`${after}/`) ? [key.slice(after.length + 1)] : []));
  const columns = [
    ["Environment", (name) => name, "name"],
    ["Tasks", (name) => number(fitness[`eval_tasks/${name}`]), "numeric"],
    [METRICS[metric].title, (name) => change(metric, fitness[`${before}/${name}`], fitness[`${after}/${name}`]), "numeric"],
  ];
  return when(names.length, () => section("By environment", table(columns, names)));
}

function details(run) {
  const { publication, config } = run;
  const published = publication?.event;
  const status = publication && publicationBadge(publication.status, published?.model_url);
  const parent = config.from_run ?? config.resume_run;
  const given = Object.entries(config).filter(([, value]) => value != null);
  return html`
    ${facts([
      ["Publication", publication && html`${status} ${publication.reason}`],
      ["Gate", run.gate?.reason],
      ["Model", address(published?.model_url)],
      ["Dataset", address(published?.repo_url)],
      ["Best prompt", run.best_prompt && raw(run.best_prompt)],
      ["Weights from", parent && runLink(parent)],
      ["Population", config.trigger_reason === "evolution" ? populationLink(config.population_id) : config.population_id],
      ["Asked for by", config.trigger_reason],
      ["Commit of the model", run.base_revision && html`<code class="copy">${run.base_revision}</code>`],
      ["As a file", html`<code class="copy">evomesh show ${run.run_id} --config</code>`],
      ["Correlation id", html`<code class="copy">${run.correlation_id}</code>`],
    ])}
    ${folded("All settings", facts(given.map(([name, value]) => [name, text(value)])))} ${curvesTable(run)}
  `;
}

// The settings that the user chose, without those that only fit a first run.
function settingsToTrainFurther({ run_id: id, config, plan, best_prompt: best }, { properties }) {
  const leftOut = [...FIRST_RUN_ONLY, ...Object.keys(plan?.settings ?? {})];
  const chosen = Object.entries({ ...config, ...best }).filter(
    ([name, value]) => value != null && value !== properties[name]?.default && !leftOut.includes(name),
  );
  // A prompt that is redacted here is inherited whole from the run.
  const texts = chosen.map(([name, value]) => [name, text(value)]).filter(([, value]) => !value.includes("[REDACTED]"));
  return { ...Object.fromEntries(texts), from_run: id };
}

function actions(run, schema) {
  const cancel = async () => {
    await post(path`agentgym/train/cancel/${run.run_id}`);
    return `Run ${run.run_id} is cancelled.`;
  };
  const confirmCancel = confirmHandler(`Stop run ${run.run_id} for good?`, cancel);
  const madeMistakes = run.metric === "success_rate" && run.score != null && run.score < 1;
  const hasWrongAnswers = madeMistakes && run.files_left === "all";
  return html`
    ${when(hasWrongAnswers, () => html`<a class="button" href=${wrongLink(run.run_id)}>Wrong answers</a>`)}
    <a class="button" href=${link(["runs"], { pick: run.run_id })}>Compare</a>
    ${when(
      isOver(run) && run.checkpoint_path,
      () => html`<a class="button" href=${link(["start"], settingsToTrainFurther(run, schema))}>Train further</a>`,
    )}
    ${when(
      isOver(run) && run.config.algorithm !== "feedback",
      () => html`<a class="button" href=${link(["start"], { like: run.run_id })}>Start again</a>`,
    )}
    ${when(!isOver(run), () => html`<button class="danger" @click=${confirmCancel}>Cancel run</button>`)}
  `;
}

export const summary = (run) => [run.environment, run.base_model, run.config.algorithm].filter(Boolean).join(" · ");

export const runPage = {
  title: ({ parts }) => parts[1],
  async load({ parts, query }) {
    const run = await loadRun(parts[1]);
    const schema = await getCached("internal/dashboard/request-schema");
    const batches = await loadBatches(run, query);
    return { run, schema, batches };
  },
  view: ({ run, batches, schema }, { query }) => html`
    ${heading(html`${run.run_id} ${badge(run.status)}`, summary(run), actions(run, schema))} ${explanations(run)}
    <div class="tiles">${scores(run)}</div>
    ${byEnvironment(run)} ${charts([run])}
    ${labelSections(run)} ${testSection(run, batches, query)} ${stepSection(run, batches, query)}
    ${when(run.plan, () => section("Plan", planTable(run.plan)))} ${section("Details", details(run))}
  `,
};
