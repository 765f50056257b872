// A population as a picture: a column for each generation, and a line from each member to its parent.

import { fitnessFormat, number, wholePercent, words } from "../format.js";
import { link } from "../route.js";
import { html, svg } from "../vendor/lit-html.js";

// In pixels.
const COLUMN = 170;
const ROW = 56;
const RADIUS = 21;
const TOP = 56;

const place = (member) => [(member.generation - 0.5) * COLUMN, TOP + member.slot * ROW];

export const genesOf = (member) =>
  Object.entries(member.genes)
    .map(([name, value]) => `${words(name)} ${number(value)}`)
    .join(", ");

function edge(parent, child, winning) {
  const [x1, y1] = place(parent);
  const [x2, y2] = place(child);
  const middle = (x1 + x2) / 2;
  const curve = `M${x1 + RADIUS},${y1} C${middle},${y1} ${middle},${y2} ${x2 - RADIUS},${y2}`;
  return svg`<path class="edge ${winning ? "winning" : ""}" d=${curve} />`;
}

function node(member, winning, metric, topFitness) {
  const [x, y] = place(member);
  const score = member.fitness == null ? member.status : `fitness ${fitnessFormat(metric)(member.fitness)}`;
  const about = `Generation ${member.generation}, member ${member.slot + 1}: ${score}; ${genesOf(member)}`;
  const short = metric === "success_rate" ? wholePercent : (fitness) => Number(fitness.toPrecision(2));
  const mark = { running: "…", waiting: "…" }[member.status] ?? "×";
  const opacity = (0.55 * Math.max(member.fitness ?? 0, 0)) / topFitness;
  return svg`
    <a class="node ${winning ? "winning" : ""}" href=${link(["runs", member.run_id])} aria-label=${about}>
      <title>${about}</title>
      <circle class="disc" cx=${x} cy=${y} r=${RADIUS} />
      <circle class="tint" cx=${x} cy=${y} r=${RADIUS} fill-opacity=${opacity} />
      <text x=${x} y=${y}>${member.fitness == null ? mark : short(member.fitness)}</text>
    </a>
  `;
}

export function lineage(members, best, metric) {
  const byRun = new Map(members.map((member) => [member.run_id, member]));
  const winners = new Set();
  for (let member = byRun.get(best); member; member = byRun.get(member.parent)) winners.add(member);

  const topFitness = members.reduce((most, member) => Math.max(most, member.fitness ?? 0), 1);
  const generations = members.at(-1).generation;
  const lastSlot = members.reduce((most, member) => Math.max(most, member.slot), 0);
  const height = TOP + ROW * (lastSlot + 0.6);
  const children = members.filter((member) => byRun.has(member.parent));
  return html`
    <div class="scroll">
      <svg class="lineage" role="group" aria-label="Lineage" width=${generations * COLUMN} height=${height}>
        ${Array.from(
          { length: generations },
          (_, index) => svg`<text class="label" x=${(index + 0.5) * COLUMN} y="14">Generation ${index + 1}</text>`,
        )}
        ${children.map((child) => edge(byRun.get(child.parent), child, winners.has(child)))}
        ${members.map((member) => node(member, winners.has(member), metric, topFitness))}
      </svg>
    </div>
  `;
}
