// A test on a closed set of labels: accuracy by label, confusions, and replies that are no label.

import { count, number, percent } from "../format.js";
import { section, table, when } from "../parts.js";
import { html, nothing } from "../vendor/lit-html.js";
import { wrongLink } from "./wrong.js";

// Text that links to its wrong answers, as long as the run has its episodes.
const linked = (run, filter, text) =>
  run.files_left === "all" ? html`<a href=${wrongLink(run.run_id, filter)}>${text}</a>` : text;

function accuracy({ tasks, correct }) {
  if (!tasks) return html`<span class="muted">not in the test</span>`;
  return html`<span class="progress"
    >${percent(correct / tasks)}<progress aria-hidden="true" max=${tasks} value=${correct}></progress
  ></span>`;
}

function scoresSection(run, { scores }) {
  const columns = [
    ["Label", ({ label, tasks, correct }) => (correct < tasks ? linked(run, { label }, label) : label), "long"],
    ["Right", ({ tasks, correct }) => `${number(correct)} of ${number(tasks)}`, "numeric"],
    ["Accuracy", accuracy, "numeric"],
  ];
  const about = html`<span class="muted small">${count(scores.length, "label")}, the worst first.</span>`;
  return section("Accuracy by label", table(columns, scores), about);
}

function confusionsSection(run, { confusions, confused }) {
  const pair = ({ expected, predicted }) => linked(run, { label: expected, predicted }, `${expected} → ${predicted}`);
  const columns = [
    ["Expected → predicted", pair, "long"],
    ["Tasks", (confusion) => number(confusion.count), "numeric"],
  ];
  const about = html`<span class="muted small">Replies with a wrong label: ${number(confused)}.</span>`;
  return section("Commonest confusions", confused ? table(columns, confusions) : nothing, about);
}

function noLabelSection(run, { no_label: total, unfinished, no_label_replies: replies }) {
  const columns = [
    ["Commonest replies", ({ reply }) => html`<span class="said">${reply || "(empty)"}</span>`, "long"],
    ["Tasks", (reply) => number(reply.count), "numeric"],
  ];
  const about = total
    ? html`${linked(run, { no_label: true }, count(total, "task"))}
      ${when(unfinished, () => html`<span class="muted small">${number(unfinished)} unfinished</span>`)}`
    : html`<span class="muted small">None.</span>`;
  return section("Replies that are no label", total ? table(columns, replies) : nothing, about);
}

export function labelSections(run) {
  const report = run.breakdown?.labels;
  if (!report) return nothing;
  return html`
    <div class="halves labels">
      ${scoresSection(run, report)}
      <div class="stack">${confusionsSection(run, report)} ${noLabelSection(run, report)}</div>
    </div>
  `;
}
