// Populations, and one of them with its lineage.

import { get, path, post } from "../api.js";
import { fitnessFormat, number } from "../format.js";
import { badge, change, empty, heading, populationLink, runLink, section, table, tile, timeAgo, when } from "../parts.js";
import { confirmHandler } from "../route.js";
import { html } from "../vendor/lit-html.js";
import { agentName } from "./agents.js";
import { evolveForm, forgetEvolveForm } from "./evolve.js";
import { computeCharts, effectsTable } from "./findings.js";
import { genesOf, lineage } from "./lineage.js";
import { listPage } from "./list.js";

const COLUMNS = [
  ["Population", ({ population_id: id }) => populationLink(id), "name"],
  ["Status", (population) => badge(population.status)],
  ["Agent", agentName, "name"],
  ["Generation", (population) => population.generation, "numeric"],
  ["Best fitness", (population) => fitnessFormat(population.metric)(population.best_fitness), "numeric"],
  ["Winner's test", (population) => runLink(population.final_run), "name"],
  ["Asked", (population) => timeAgo(population.created_at), "numeric"],
];
const memberColumns = (metric) => [
  ["Run", (member) => runLink(member.run_id), "name"],
  ["Status", (member) => badge(member.status)],
  ["Fitness", (member) => fitnessFormat(metric)(member.fitness), "numeric"],
  ["Tokens", (member) => number(member.tokens), "numeric"],
  ["Genes", genesOf, "long"],
  ["Parent", (member) => runLink(member.parent), "name"],
];
const FITNESS = {
  success_rate: "Success",
  mean_reward: "Mean reward",
  loss: "e to the minus loss",
  win_rate: "Judged win rate",
  preference_accuracy: "Preference accuracy",
};
const NONE = empty(
  "No populations yet",
  "Members train with different settings, and the better ones take the place of the worse.",
  "evomesh evolve fetch",
);

const list = listPage({
  title: "Populations",
  about: "A population searches for an agent's settings while it trains.",
  url: "agentgym/populations",
  columns: COLUMNS,
  none: NONE,
});

export const populationsPage = {
  ...list,
  leave: forgetEvolveForm,
  view: (reply) => html`${list.view(reply)} ${section("Start a population", evolveForm())}`,
};

function view([population, { members }]) {
  const { population_id: id, config, metric, result } = population;
  const cancel = async () => {
    await post(path`agentgym/populations/${id}/cancel`);
    return `Population ${id} is cancelled.`;
  };
  const confirmCancel = confirmHandler(`Stop population ${id} for good?`, cancel);
  const button = html`<button class="danger" @click=${confirmCancel}>Cancel</button>`;
  const explanation = `${FITNESS[metric]} on validation tasks. The best member's line is marked.`;
  const legend = html`<span class="muted small">${explanation}</span>`;
  const promoted = result?.promoted ? "yes" : "no";
  const membersTable = table(memberColumns(metric), population.members);
  const waiting = empty("No members yet", "The population begins once its agent has no other run in flight.");
  const progress = config.budget
    ? tile("Tokens", number(population.tokens), `of ${number(config.budget)}, by ${config.method.replace("_", " ")}`)
    : tile("Generation", `${population.generation} of ${config.generations}`, `${config.population_size} members`);
  const replay = html`<pre>evomesh show ${id} --schedule > schedule.yaml\nevomesh train --config schedule.yaml</pre>`;
  const about = [population.environment, population.base_model, population.reason].filter(Boolean).join(" · ");
  return html`
    ${heading(
      html`${id} ${badge(population.status)}`,
      about,
      when(["pending", "running"].includes(population.status), () => button),
    )}
    <div class="tiles">
      ${progress}
      ${tile("Best of the ended generations", fitnessFormat(metric)(population.best_fitness), runLink(population.best_run))}
      ${tile("The winner's test", change(metric, result?.baseline_score, result?.score), runLink(population.final_run))}
      ${tile("Promoted", result ? promoted : "–", "Only if it beats the champion.")}
    </div>
    ${computeCharts(population, members)}
    ${section("Lineage", members.length ? lineage(members, population.best_run, metric) : waiting, legend)}
    ${when(members.length, () => section(`Generation ${population.generation}`, membersTable))}
    ${when(members.length, () => section("Which settings mattered", effectsTable(population.gene_effects)))}
    ${when(population.schedule, () => section("Train the best member again", replay))}
  `;
}

export const populationPage = {
  title: ({ parts }) => parts[1],
  async load({ parts: [, id] }) {
    const [population, { members }, { jobs }] = await Promise.all([
      get(path`agentgym/populations/${id}`),
      get(path`agentgym/populations/${id}/lineage`),
      get("agentgym/train/jobs", { status: "running", limit: 1000 }),
    ]);
    // The controller calls a member running from its launch on.
    const taken = new Set(jobs.map((run) => run.run_id));
    for (const member of [...members, ...population.members]) {
      if (member.status === "running" && !taken.has(member.run_id)) member.status = "waiting";
    }
    return [population, { members }];
  },
  view,
};
