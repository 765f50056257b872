// A run's plan, and the preview of it that follows the start form.

import { post } from "../api.js";
import { callout, table } from "../parts.js";
import { redraw } from "../route.js";
import { html } from "../vendor/lit-html.js";

const TYPING_PAUSE_MS = 500;
const COLUMNS = [
  ["Topic", (line) => line.topic, "name"],
  ["Choice", (line) => line.choice, "third"],
  ["Reason", (line) => html`<span class="muted">${line.reason}</span>`, "long"],
];

export const planTable = (plan) => table(COLUMNS, plan.lines);

let readRequest = null; // set while the form is shown
let preview = {}; // `plan` or `error`, and `outdated`
let formVersion = 0;
let isLoading = false;
let isDrawing = false;
let timer;

function show(next) {
  preview = next;
  isDrawing = true;
  redraw();
  isDrawing = false;
}

async function fetchPreview() {
  try {
    const request = readRequest();
    return request.environment ? { plan: await post("agentgym/train/plan", request) } : {};
  } catch (error) {
    return { error };
  }
}

// A worker makes each plan, so only one is asked for at a time.
async function loadPreview() {
  if (isLoading || !readRequest) return;
  const loadedVersion = formVersion;
  isLoading = true;
  show({ ...preview, outdated: true });
  const loaded = await fetchPreview();
  isLoading = false;
  if (loadedVersion === formVersion) show(loaded);
  else loadPreview();
}

export function refreshPreview() {
  formVersion += 1;
  clearTimeout(timer);
  timer = setTimeout(loadPreview, TYPING_PAUSE_MS);
}

export function startPreview(read) {
  readRequest = read;
  refreshPreview();
}

export function forgetPreview() {
  readRequest = null;
  preview = {};
  formVersion += 1;
}

// An upload ends with a redraw, and may have replaced the tasks under an unchanged name.
addEventListener("redraw", () => {
  if (readRequest && !isDrawing) refreshPreview();
});

function previewBody({ plan, error, outdated }) {
  if (plan) return planTable(plan);
  if (error) return callout("warn", "No plan yet.", error.message);
  const note = outdated ? "Making the plan…" : "Choose an environment to see how it would be trained.";
  return html`<p class="muted">${note}</p>`;
}

export const planPreview = () => html`
  <section aria-label="Plan" aria-busy=${Boolean(preview.outdated)} class=${preview.outdated ? "outdated" : ""}>
    <h3>Plan</h3>
    ${previewBody(preview)}
  </section>
`;
