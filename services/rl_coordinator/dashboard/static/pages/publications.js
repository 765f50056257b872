// What the publisher has written, what waits, and what the gate said.

import { address, change, empty, facts, moment, publicationBadge, runLink, verdict } from "../parts.js";
import { html } from "../vendor/lit-html.js";
import { listPage } from "./list.js";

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
  ["Status", (job) => publicationBadge(job.status, job.model_url)],
  ["Gate", (job) => verdict(job.gate)],
  ["Success", ({ gate }) => change(gate?.baseline, gate?.trained), "numeric"],
  ["Result", result, "long"],
  ["Asked", (job) => moment(job.created_at), "numeric"],
];
const NONE = empty(
  "Nothing is published yet",
  "Each completed run publishes its episodes, and its model if that passes the gate.",
);

export const publicationsPage = listPage({
  title: "Publications",
  about: "The gate lets weights out only if they beat the starting model on held-out tasks.",
  url: "internal/dashboard/publications",
  columns: COLUMNS,
  none: NONE,
});
