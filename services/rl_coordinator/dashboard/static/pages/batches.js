// A run's episodes as lists: each held-out task before and after, and those of one step.

import { getCached, path } from "../api.js";
import { number } from "../format.js";
import { empty, outcome, section, table, tabs, when } from "../parts.js";
import { clampedInteger, link, linkWith, replaceQuery } from "../route.js";
import { html, nothing } from "../vendor/lit-html.js";
import { isOffline } from "./curves.js";

const ROWS_SHOWN = 8;
const CHANGES = {
  learnt: ({ before, after }) => before?.success === false && after?.success,
  lost: ({ before, after }) => before?.success && after?.success === false,
  unsolved: ({ before, after }) => !(after ?? before).success,
};

export async function loadBatches(run, query) {
  const step = clampedInteger(query.step, 1, run.current_epoch, run.current_epoch);
  const episodes = async (kind, step) => {
    if (step == null) return [];
    const batch = await getCached(path`internal/dashboard/runs/${run.run_id}/episodes`, { kind, step });
    return batch.episodes;
  };
  const test = (kind) => episodes(kind, run.batches.find((batch) => batch.kind === kind)?.step);
  try {
    const [before, after, played] = await Promise.all([
      test("baseline"),
      test("final"),
      episodes("step", step || null),
    ]);
    return { step, before, after, played };
  } catch (error) {
    return { step, before: [], after: [], played: [], problem: error.message }; // the curves are still worth showing
  }
}

function pagedTable(columns, rows, key, query) {
  const skip = clampedInteger(query[key], 0, rows.length - 1, 0);
  const end = Math.min(skip + ROWS_SHOWN, rows.length);
  return html`
    ${table(columns, rows.slice(skip, end))}
    <nav class="pager" aria-label="Pages">
      <span class="muted">${skip + 1} to ${end} of ${number(rows.length)}</span>
      ${when(skip, () => html`<a href=${linkWith({ [key]: Math.max(skip - ROWS_SHOWN, 0) || null })}>← Previous</a>`)}
      ${when(end < rows.length, () => html`<a href=${linkWith({ [key]: end })}>Next →</a>`)}
    </nav>
  `;
}

export const task = (...episodes) =>
  html`<a class="clamp" href=${link(["episodes", ...episodes.map(({ id }) => id)], { run: episodes[0].run_id })}
    >${episodes[0].prompt || episodes[0].task_id}</a
  >${when(episodes[0].answer, () => html`<span class="clamp muted small">Expected: ${episodes[0].answer}</span>`)}`;

export const result = (episode) =>
  episode ? html`<div class="result">${outcome(episode)}<span class="clamp said">${episode.reply}</span></div>` : "–";

export function testSection(run, { before, after, problem }, query) {
  const earlier = new Map(before.map((episode) => [episode.task_id, episode]));
  const pairs = after.length
    ? after.map((episode) => ({ before: earlier.get(episode.task_id), after: episode }))
    : before.map((episode) => ({ before: episode }));
  const changed = (pair) => Number(Boolean(CHANGES.learnt(pair) || CHANGES.lost(pair)));
  pairs.sort((a, b) => changed(b) - changed(a));
  const title = "Before and after";
  if (!pairs.length) return section(title, empty("No tests to show", problem ?? "The model has not been tested."));

  const chosen = pairs.filter(Object.hasOwn(CHANGES, query.tasks) ? CHANGES[query.tasks] : () => true);
  const countOf = (name) => number(pairs.filter(CHANGES[name]).length);
  const kinds = before.length && after.length ? Object.keys(CHANGES) : ["unsolved"];
  const counted = kinds.map((name) => [name, `${name} ${countOf(name)}`]);
  const columns = [
    [
      run.config.eval_split === "train" ? "Training task" : "Held-out task",
      (pair) => task(...[pair.before, pair.after].filter(Boolean)),
      "long",
    ],
    ["Before", (pair) => result(pair.before), "third"],
    ["After", (pair) => (after.length || !run.completed_at ? result(pair.after) : "not tested again"), "third"],
  ];
  return section(
    title,
    chosen.length ? pagedTable(columns, chosen, "task", query) : empty("No such task", "Choose another kind above."),
    tabs("Tasks", "tasks", [["", `all ${number(pairs.length)}`], ...counted], { task: null }),
  );
}

export function stepSection(run, { step, played, problem }, query) {
  const last = run.current_epoch;
  const columns = [
    ["Task", (episode) => task(episode), "long"],
    ["Last reply", result, "third"],
    ["Turns", (episode) => episode.turns, "numeric"],
    ["Reward", (episode) => number(episode.reward), "numeric"],
  ];
  const choose = (event) => replaceQuery({ step: event.target.value, episode: null });
  const slider = html`
    <label class="slider">
      Step ${step}
      <input type="range" min="1" max=${last} .value=${step} @change=${choose} />
    </label>
  `;
  const why =
    problem ?? (last ? "This step played none: it imitated solutions, or tried prompts." : "No step is done.");
  const body = played.length ? pagedTable(columns, played, "episode", query) : empty("No episodes to show", why);
  // Offline steps play no episodes, unless a teacher does.
  if (!(run.total_epochs || run.current_epoch) || (isOffline(run) && !run.config.teacher)) return nothing;
  return section("Training episodes", body, last > 1 ? slider : nothing);
}
