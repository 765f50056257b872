// The newest episodes of all runs, imports and sessions.

import { get } from "../api.js";
import { number } from "../format.js";
import { empty, heading, PAGE, paged, section } from "../parts.js";
import { html } from "../vendor/lit-html.js";
import { result, task } from "./batches.js";

const COLUMNS = [
  ["Task", (episode) => task(episode), "long"],
  ["Last reply", result, "third"],
  ["Run", (episode) => episode.run_id ?? "–", "name"],
  ["Split", (episode) => episode.split],
  ["Reward", (episode) => number(episode.reward), "numeric"],
];
const NONE = empty(
  "No episodes yet",
  "Each run records what its model said. You can bring your own too:",
  "evomesh import FILE",
);

export const episodesPage = {
  title: () => "Episodes",
  load: ({ query }) => get("internal/dashboard/episodes", { before: query.before, limit: PAGE + 1 }),
  view: ({ episodes }) => html`
    ${heading("Episodes", "What the agents said. A run's own page has them by step, and before against after.")}
    ${section("Newest first", paged(COLUMNS, episodes, NONE))}
  `,
};
