// What the publisher has written, what waits, and what the gate said.

import { get } from "../api.js";
import {
  address,
  badge,
  change,
  empty,
  facts,
  heading,
  moment,
  PAGE,
  paged,
  runLink,
  section,
  verdict,
} from "../parts.js";
import { html } from "../vendor/lit-html.js";

const subject = (job) => (job.own_run ? runLink(job.run_id) : job.subject);

const result = ({ reason, gate, model_url: model, repo_url: dataset }) => html`
  <p>${reason ?? gate?.reason}</p>
  ${facts([
    ["Model", address(model)],
    ["Dataset", address(dataset)],
  ])}
`;

const COLUMNS = [
  ["Of", subject, "name"],
  ["Status", (job) => badge(job.status)],
  ["Gate", (job) => verdict(job.gate)],
  ["Success", ({ gate }) => change(gate?.baseline, gate?.trained), "numeric"],
  ["Result", result, "long"],
  ["Asked", (job) => moment(job.created_at), "numeric"],
];
const NONE = empty(
  "Nothing is published yet",
  "Each completed run publishes its episodes, and its model if that passes the gate.",
);

export const publicationsPage = {
  title: () => "Publications",
  load: ({ query }) => get("internal/dashboard/publications", { before: query.before, limit: PAGE + 1 }),
  view: ({ publications }) => html`
    ${heading("Publications", "The gate lets weights out only if they beat the starting model on held-out tasks.")}
    ${section("Newest first", paged(COLUMNS, publications, NONE))}
  `,
};
