// The pieces that pages are made of. lit-html puts every value in as text.

import { duration, METRICS, text, words } from "./format.js";
import { currentRoute, link, linkWith } from "./route.js";
import { repeat } from "./vendor/directives/repeat.js";
import { html, nothing } from "./vendor/lit-html.js";

const TONES = {
  good: ["ok", "completed", "published", "champion", "promote", "passed", "solved", "replayed"],
  busy: ["running", "training", "train", "busy", "canary"],
  warn: ["degraded", "pending", "waiting", "overridden", "rolled_back", "roll_back", "withdraw", "refused", "outage"],
  bad: ["unhealthy", "down", "failed", "error"],
};

export const PAGE_SIZE = 25;

export const when = (condition, make) => (condition ? make() : nothing);

export function badge(state, label = words(state)) {
  const tone = Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "";
  return html`<span class="badge ${tone}">${label}</span>`;
}

// A plain "published" would suggest a model.
export const publicationBadge = (status, model) => badge(status === "published" && !model ? "dataset_only" : status);

export function outcome({ success, error, reward }) {
  if (error) return badge(reward == null ? "outage" : "error");
  return when(success != null, () => badge(success ? "solved" : "failed"));
}

export const heading = (title, about, actions) => html`
  <header class="heading">
    <div>
      <h1 tabindex="-1">${title}</h1>
      ${when(about, () => html`<p class="muted">${about}</p>`)}
    </div>
    <div class="actions">${actions}</div>
  </header>
`;

export const section = (title, body, aside) => html`
  <section class="card" aria-label=${title}>
    <header><h2>${title}</h2><div class="actions">${aside}</div></header>
    ${body}
  </section>
`;

export const callout = (tone, title, body) =>
  html`<div class="callout ${tone}" role=${tone === "bad" ? "alert" : "note"}><strong>${title}</strong> ${body}</div>`;

export const empty = (title, explanation, command) => html`
  <div class="empty">
    <p><strong>${title}</strong></p>
    <p class="muted">${explanation}</p>
    ${when(command, () => html`<code>${command}</code>`)}
  </div>
`;

export const tile = (label, value, note) => html`
  <div class="tile">
    <div class="muted">${label}</div>
    <div class="figure">${value}</div>
    <div class="muted small">${note}</div>
  </div>
`;

// `columns` are [title, cell, class]. On a narrow screen each row becomes a list with those titles.
export const table = (columns, rows) => html`
  <div class="scroll">
    <table>
      <thead>
        <tr>${columns.map(([title, , kind]) => html`<th scope="col" class=${kind ?? ""}>${title}</th>`)}</tr>
      </thead>
      <tbody>
        ${repeat(
          rows,
          (row, index) => row.id ?? row.number ?? row.name ?? index, // so that focus stays with its row
          (row) =>
            html`<tr>
              ${columns.map(
                ([title, cell, kind]) => html`<td data-title=${title} class=${kind ?? ""}><div>${cell(row)}</div></td>`,
              )}
            </tr>`,
        )}
      </tbody>
    </table>
  </div>
`;

export const facts = (pairs) => html`
  <dl class="facts">
    ${pairs.filter(([, value]) => value != null).map(([name, value]) => html`<dt>${name}</dt><dd>${value}</dd>`)}
  </dl>
`;

export const folded = (title, body) => html`<details><summary>${title}</summary>${body}</details>`;

export const raw = (value) => html`<pre>${text(value, 2)}</pre>`;

export const timeAgo = (time) =>
  when(
    time,
    () =>
      html`<time datetime=${time} title=${new Date(time).toLocaleString()}
        >${duration((Date.now() - new Date(time)) / 1000)} ago</time
      >`,
  );

export const runLink = (id) => when(id, () => html`<a href=${link(["runs", id])}>${id}</a>`);

export const populationLink = (id) => when(id, () => html`<a href=${link(["populations", id])}>${id}</a>`);

// Only a web address becomes a link. A browser would not follow file:// from here.
export const address = (url) =>
  /^https?:\/\//.test(url ?? "")
    ? html`<a href=${url} target="_blank" rel="noreferrer">${url}</a>`
    : url && html`<code class="copy">${url}</code>`;

export function change(metric, before, after) {
  const { format } = METRICS[metric];
  return before == null ? format(after) : html`<span class="muted">${format(before)} →</span> ${format(after)}`;
}

// For a column whose rows differ in their metric.
export function namedChange(metric, before, after) {
  const name = html`<div class="muted small">${METRICS[metric].title.toLowerCase()}</div>`;
  return html`${change(metric, before, after)} ${when(after != null || before != null, () => name)}`;
}

export const gateChange = (gate) => (gate ? namedChange(gate.metric, gate.baseline, gate.trained) : "–");

export function verdict(gate) {
  if (!gate) return nothing;
  if (gate.passed) return badge("passed");
  return badge(gate.overridden ? "overridden" : "refused");
}

// Links that set one key of the address. `choices` are [value, label].
export const tabs = (label, key, choices, reset = {}) => html`
  <nav class="tabs" aria-label=${label}>
    ${choices.map(([value, label]) => {
      const chosen = (currentRoute().query[key] ?? "") === value;
      return html`<a href=${linkWith({ [key]: value, ...reset })} aria-current=${chosen ? "true" : nothing}>${label}</a>`;
    })}
  </nav>
`;

// For a list that the mesh pages. The caller loads one row more than is shown, to know if there are older rows.
export function paged(columns, rows, ifNone, { key = "before", cursor = "number" } = {}) {
  const isLaterPage = currentRoute().query[key];
  const hasOlder = rows.length > PAGE_SIZE;
  return html`
    ${rows.length || isLaterPage ? table(columns, rows.slice(0, PAGE_SIZE)) : ifNone}
    <nav class="pager" aria-label="Pages" ?hidden=${!isLaterPage && !hasOlder}>
      ${when(isLaterPage, () => html`<a href=${linkWith({ [key]: null })}>← Newest</a>`)}
      ${when(hasOlder, () => html`<a href=${linkWith({ [key]: rows[PAGE_SIZE - 1][cursor] })}>Older →</a>`)}
    </nav>
  `;
}
