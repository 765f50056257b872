// What a population has found: its score against its compute, and which genes mattered.

import "../chart.js";
import { fitnessFormat, number, words } from "../format.js";
import { empty, table } from "../parts.js";
import { html, nothing } from "../vendor/lit-html.js";

// Members count in the order of their generations and slots, whichever ended first.
function pointsOf(members, read) {
  let tokens = 0;
  const points = [];
  for (const member of members) {
    tokens += member.tokens ?? 0;
    if (member.tokens && read(member) != null) points.push([tokens, read(member)]);
  }
  return points;
}

function chart(title, points, format, better, steps) {
  if (!points.length) return nothing;
  let best = points[0][1];
  const bestSoFar = points.map(([tokens, value]) => [tokens, (best = better(best, value))]);
  const lines = [
    { label: "best so far", colour: "--accent", points: bestSoFar },
    { label: "members", colour: "--second", points, dots: true },
  ];
  const description = `From ${format(points[0][1])} to ${format(best)}, in ${number(points.at(-1)[0])} tokens`;
  return html`
    <section class="card chart" aria-label=${title}>
      <header><h2>${title}</h2><span class="muted small">On validation tasks, by the tokens of all members.</span></header>
      <line-chart role="img" aria-label=${description} .plot=${{ lines, format, steps, unit: "tokens" }}></line-chart>
    </section>
  `;
}

export function computeCharts({ config, metric, tokens }, members) {
  if (!tokens) return nothing;
  const end = Math.max(tokens, config.budget ?? 0);
  const fitness = pointsOf(members, (member) => member.fitness);
  const loss = pointsOf(members, (member) => member.solution_loss);
  return html`
    <div class="charts">
      ${chart("Fitness against compute", fitness, fitnessFormat(metric), Math.max, end)}
      ${chart("Loss against compute", loss, number, Math.min, end)}
    </div>
  `;
}

function verdict({ correlation, is_clear }) {
  if (!is_clear) return "within chance";
  return correlation > 0 ? "higher did better" : "lower did better";
}

const EFFECT_COLUMNS = [
  ["Setting", (effect) => words(effect.gene), "name"],
  ["Effect", verdict],
  ["Correlation with rank", (effect) => effect.correlation.toFixed(2), "numeric"],
  ["Members compared", (effect) => effect.members, "numeric"],
];

export const effectsTable = (effects) =>
  effects.length
    ? table(EFFECT_COLUMNS, effects)
    : empty("Too few members to tell", "Only members with the same parent are compared.");
