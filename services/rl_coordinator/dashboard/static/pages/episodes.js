// The newest episodes of all runs, imports and sessions.

import { number } from "../format.js";
import { empty, runLink } from "../parts.js";
import { result, task } from "./batches.js";
import { listPage } from "./list.js";

const COLUMNS = [
  ["Task", (episode) => task(episode), "long"],
  ["Last reply", result, "third"],
  ["Run", (episode) => (episode.own_run ? runLink(episode.run_id) : (episode.run_id ?? "–")), "name"],
  ["Split", (episode) => episode.split],
  ["Reward", (episode) => number(episode.reward), "numeric"],
];
const NONE = empty(
  "No episodes yet",
  "Each run records what its model said. You can bring your own too:",
  "evomesh import FILE",
);

export const episodesPage = listPage({
  title: "Episodes",
  about: "What the agents said. A run's own page has them by step, and before against after.",
  url: "internal/dashboard/episodes",
  columns: COLUMNS,
  none: NONE,
});
