// The controller's agents, their champions, and its decisions with their reasons.

import { get, post } from "../api.js";
import { duration, number, words } from "../format.js";
import {
  address,
  badge,
  empty,
  gateChange,
  heading,
  PAGE_SIZE,
  paged,
  populationLink,
  runLink,
  section,
  tabs,
  timeAgo,
  verdict,
  when,
} from "../parts.js";
import { confirmHandler, link } from "../route.js";
import { html } from "../vendor/lit-html.js";

export const agentName = (row) =>
  html`${row.environment} ${when(row.base_model, () => html`<div class="muted small">${row.base_model}</div>`)}`;

function repository(agent) {
  if (!agent.repository_is_current) return html`${badge("waiting", "not moved yet")} ${agent.repository_problem}`;
  return address(agent.repository?.model_url) ?? "–";
}

function busyWith({ in_flight: id, in_flight_is_population: isPopulation }) {
  if (!id) return "–";
  return isPopulation ? populationLink(id) : runLink(id);
}

// The controller refuses to leave an agent without a champion unless it is told to, so that takes a second question.
export function rollbackButton({ environment, base_model, champion }) {
  const rollBack = (more) => post("agentgym/champions/rollback", { environment, base_model, ...more });
  const work = async () => {
    const agent = await rollBack().catch((error) => {
      const isOnlyChampion = error.status === 409 && /to.base/.test(error.message);
      if (isOnlyChampion && confirm("There is no earlier champion. Go back to the base model?")) {
        return rollBack({ to_base: true });
      }
      throw error;
    });
    return `The champion of ${environment} is now ${agent.champion ?? "the base model"}.`;
  };
  return html`<button class="danger" @click=${confirmHandler(`Roll back ${champion}?`, work)}>Roll back</button>`;
}

const AGENT = ["Agent", agentName, "name"];
const LISTS = {
  agents: {
    title: "Agents",
    none: empty(
      "No agents yet",
      "One appears with its first fitness report, or when you watch it:",
      "evomesh watch fetch",
    ),
    columns: [
      ["Agent", (agent) => html`<a href=${link(["agents", agent.environment])}>${agentName(agent)}</a>`, "name"],
      ["Fitness", (agent) => number(agent.fitness), "numeric"],
      ["Champion", (agent) => (agent.champion ? runLink(agent.champion) : "the base model"), "name"],
      ["Tested", (agent) => (agent.every ? `every ${duration(agent.every)}` : "by reports")],
      ["Busy with", busyWith, "name"],
      ["Repository", repository, "long"],
      ["Undo", (agent) => when(agent.champion, () => rollbackButton(agent))],
    ],
  },
  champions: {
    title: "Champions",
    none: empty("No champions yet", "A run becomes one by beating the agent's present model on held-out tasks."),
    columns: [
      ["Run", (champion) => runLink(champion.run_id), "name"],
      AGENT,
      ["Status", (champion) => badge(champion.status)],
      ["Score", ({ gate }) => gateChange(gate), "numeric"],
      ["Gate", ({ gate }) => html`${verdict(gate)} ${gate.reason}`, "long"],
      ["Promoted", (champion) => timeAgo(champion.promoted_at), "numeric"],
    ],
  },
  decisions: {
    title: "Decisions",
    none: empty("No decisions to show", "The controller notes one for each fitness report, also when it decides to wait."),
    aside: () => tabs("Kind", "waits", [["", "without waits"], ["true", "all"]], { decisions: null }),
    columns: [
      ["When", (decision) => timeAgo(decision.decided_at)],
      AGENT,
      ["Action", (decision) => badge(decision.action)],
      ["Why", (decision) => html`<strong>${words(decision.reason)}:</strong> ${decision.explanation}`, "long"],
      ["Run", ({ run_id: run, numbers }) => (run ? runLink(run) : populationLink(numbers.population_id)), "name"],
    ],
  },
};

export function listSection(key, rows) {
  const { title, columns, none, aside } = LISTS[key];
  return section(title, paged(columns, rows, none, { key }), aside?.());
}

export const agentsPage = {
  title: () => "Agents",
  async load({ query }) {
    const list = (kind) => get(`agentgym/${kind}`, { before: query[kind], waits: query.waits ?? false, limit: PAGE_SIZE + 1 });
    return Object.assign(...(await Promise.all(Object.keys(LISTS).map(list))));
  },
  view: (data) => html`
    ${heading("Agents", "An agent is an environment and a base model. The controller retrains it when it stalls.")}
    ${Object.keys(LISTS).map((key) => listSection(key, data[key]))}
  `,
};
