// The wrong answers of a run's final test: all, or those of one label or one confusion.

import { getCached } from "../api.js";
import { count, number } from "../format.js";
import { badge, empty, heading, PAGE_SIZE, runLink, section, table, when } from "../parts.js";
import { clampedInteger, link, linkWith } from "../route.js";
import { html, nothing } from "../vendor/lit-html.js";

export const wrongLink = (runId, filter = {}) => link(["wrong", runId], filter);

const offsetIn = (query) => clampedInteger(query.offset, 0, Number.MAX_SAFE_INTEGER, 0);

function filterInWords({ label, predicted, no_label: noLabel }) {
  const parts = [];
  if (label) parts.push(`expected “${label}”`);
  if (predicted) parts.push(`predicted “${predicted}”`);
  if (noLabel) parts.push("replies that are no label");
  return parts.join(", ");
}

function remark(answer, hasLabels) {
  if (answer.unfinished) return badge("unfinished");
  return hasLabels && answer.predicted == null ? badge("no_label") : nothing;
}

function answersTable({ run_id: run, answers, has_labels: hasLabels, matching }, offset) {
  const prompt = ({ id, prompt, last_prompt: last, task_id: task }) => html`
    <div class="whole"><a href=${link(["episodes", id], { run })}>${prompt || task}</a></div>
    ${when(last, () => html`<div class="whole muted">Last prompt: ${last}</div>`)}
  `;
  const columns = [
    ["Prompt", prompt, "long"],
    ["Expected", ({ expected }) => html`<div class="whole said">${expected ?? "–"}</div>`, "third"],
    ["Reply", (answer) => html`<div class="whole said">${answer.reply}</div>${remark(answer, hasLabels)}`, "third"],
  ];
  const end = offset + answers.length;
  return html`
    ${table(columns, answers)}
    <nav class="pager" aria-label="Pages">
      <span class="muted">${number(offset + 1)} to ${number(end)} of ${number(matching)}</span>
      ${when(offset, () => html`<a href=${linkWith({ offset: Math.max(offset - PAGE_SIZE, 0) || null })}>← Previous</a>`)}
      ${when(end < matching, () => html`<a href=${linkWith({ offset: end })}>Next →</a>`)}
    </nav>
  `;
}

function view(found, { query }) {
  const filter = filterInWords(query);
  const share = `${number(found.wrong)} of ${count(found.tasks, "task")}`;
  const about = html`${runLink(found.run_id)} got ${share} wrong in its final test.`;
  const body = found.answers.length ? answersTable(found, offsetIn(query)) : empty("None", "No wrong answer is here.");
  const showAll = when(filter, () => html`<a href=${wrongLink(found.run_id)}>Show all</a>`);
  return html`${heading("Wrong answers", about)} ${section(filter ? `Only ${filter}` : "All", body, showAll)}`;
}

export const wrongPage = {
  title: () => "Wrong answers",
  isStatic: () => true,
  load: ({ parts, query }) =>
    getCached("agentgym/trajectories/wrong", {
      run_id: parts[1],
      label: query.label,
      predicted: query.predicted,
      no_label: query.no_label,
      offset: offsetIn(query),
      limit: PAGE_SIZE,
    }),
  view,
};
