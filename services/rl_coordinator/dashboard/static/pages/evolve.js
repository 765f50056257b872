// The form that starts a population.

import { get, post } from "../api.js";
import { callout, when } from "../parts.js";
import { link, randomId, redraw, submitHandler } from "../route.js";
import { html } from "../vendor/lit-html.js";

const METHODS = ["evolution", "halving", "random_search"];

let state = {}; // that of `submitHandler`, with `id` and `environments`

export function forgetEvolveForm() {
  state = {};
}

async function start(form) {
  const request = Object.fromEntries([...form].map(([name, typed]) => [name, typed.trim()]).filter(([, typed]) => typed));
  if (request.budget) request.budget = Number(request.budget);
  state.id ??= randomId("population");
  await post("agentgym/populations", { ...request, population_id: state.id });
  location.assign(link(["populations", state.id]));
}

// Asking a worker may take seconds, so the list of populations does not wait for it.
async function suggestEnvironments() {
  state.environments ??= await get("agentgym/environments").then(
    ({ environments }) => environments,
    () => undefined,
  );
  redraw();
}

export function evolveForm() {
  const failure = state.unsure ? "It may have started. Trying again is safe." : "Not started.";
  return html`
    <form @submit=${submitHandler(state, start)}>
      <div class="fields">
        <label class="field">
          environment
          <input name="environment" required list="environments" placeholder="fetch" @focus=${suggestEnvironments} />
        </label>
        <label class="field">budget, in tokens <input name="budget" type="number" min="1" placeholder="1000000" /></label>
        <label class="field">base model <input name="base_model" placeholder="what suits the worker" /></label>
        <label class="field">
          method <select name="method">${METHODS.map((method) => html`<option>${method}</option>`)}</select>
        </label>
      </div>
      <datalist id="environments">${state.environments?.map(({ name }) => html`<option value=${name}></option>`)}</datalist>
      ${when(state.error, () => callout("bad", failure, state.error))}
      <button class="primary" aria-disabled=${Boolean(state.busy)}>Start the population</button>
    </form>
  `;
}
