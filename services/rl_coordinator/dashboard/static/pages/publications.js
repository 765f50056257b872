// What the publisher has written, what waits, and what the gate said.

import { address, badge, empty, facts, gateChange, publicationBadge, runLink, timeAgo, verdict } from "../parts.js";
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

const isVacated = (job) => job.status === "published" && job.model_url && !job.holds_weights;
const status = (job) =>
  isVacated(job) ? badge("rolled_back", "base model, no weights") : publicationBadge(job.status, job.model_url);

const COLUMNS = [
  ["Of", subject, "name"],
  ["Status", status],
  ["Gate", (job) => verdict(job.gate)],
  ["Score", ({ gate }) => gateChange(gate), "numeric"],
  ["Result", result, "long"],
  ["Asked", (job) => timeAgo(job.created_at), "numeric"],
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
