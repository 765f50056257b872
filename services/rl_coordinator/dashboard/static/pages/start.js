// The form that starts a run. Its fields, with their defaults and help, come from the schema of the request.

import { get, getCached, path, post } from "../api.js";
import { text, words } from "../format.js";
import { callout, folded, heading, section, when } from "../parts.js";
import { link, randomId, redraw, replaceQuery, submitHandler } from "../route.js";
import { keyed } from "../vendor/directives/keyed.js";
import { html, nothing } from "../vendor/lit-html.js";
import { forgetPreview, planPreview, refreshPreview, startPreview } from "./plan.js";
import { forgetUpload, uploadForm } from "./upload.js";

// Only the layout is decided here. Every other setting of the schema is under "More settings".
const SHOWN_FIRST = [
  "base_model",
  "algorithm",
  "epochs",
  "steps",
  "worked_examples",
  "warm_start",
  "publish",
  "training_run_id",
];
const LEFT_OUT = ["environment", "num_epochs", "timestamp"];
const ABOUT = "Choose an environment, or make one of a file. What you leave empty is derived, or has a default.";
const ANOTHER = "another name…";
// "Start again" takes the latest model and tasks, which may have been mended since.
const NOT_REPEATED = ["base_revision", "task_versions", "tasks_from"];
const NUMBER_TYPES = { integer: "a whole number", number: "a number, such as 0.5 or 4e-4" };

let state = {}; // that of `submitHandler`, with `generatedId`, `sentId`, `typesName` and `filledIn`

// An optional setting's schema is `anyOf` its type and null.
const withoutNull = (schema) => ({ ...schema.anyOf?.[0], ...schema });

const choicesOf = (schema) => (schema.type === "boolean" ? ["true", "false"] : schema.enum);

function parseValue(name, typed, { type }) {
  if (type === "string") return typed;
  try {
    return JSON.parse(typed);
  } catch {
    const expected = NUMBER_TYPES[type];
    if (expected && Number.isFinite(Number(typed))) return Number(typed); // such as .5
    throw new Error(`${name}: must be ${expected ?? "JSON"}.`);
  }
}

// Only what the user has set. The mesh derives the rest.
function requestOf(form, properties) {
  const given = [...form].map(([name, typed]) => [name, typed.trim()]).filter(([, typed]) => typed);
  return Object.fromEntries(given.map(([name, typed]) => [name, parseValue(name, typed, withoutNull(properties[name]))]));
}

async function runExists(id) {
  try {
    await get(path`agentgym/train/status/${id}`);
    return true;
  } catch (error) {
    if (error.status === 404) return false;
    throw error;
  }
}

// The id is chosen here, so that a retry after a lost reply names the same run.
const start = (properties) => async (form) => {
  remember();
  const request = requestOf(form, properties);
  state.generatedId ??= randomId("run");
  const id = request.training_run_id ?? state.generatedId;
  if (request.training_run_id && id !== state.sentId && (await runExists(id))) {
    throw new Error(`There is a run named ${id} already. Choose another id, or leave it empty.`);
  }
  state.sentId = id;
  const run = await post("agentgym/train/start", { ...request, training_run_id: id });
  location.assign(link(["runs", run.run_id]));
};

const isDerived = (schema) => !("default" in schema);

function emptyChoice(schema) {
  if (isDerived(schema)) return "derived";
  return schema.default == null ? "any" : `${schema.default} (default)`;
}

function placeholderOf(schema) {
  if (schema.examples) return `such as ${text(schema.examples[0])}`;
  if (isDerived(schema)) return "derived";
  return schema.default == null ? nothing : text(schema.default);
}

// An empty input leaves the setting to the mesh.
function input(name, schema, value) {
  const hint = `hint-${name}`;
  const choices = choicesOf(schema);
  if (choices) {
    const option = (choice) => html`<option ?selected=${choice === value}>${choice}</option>`;
    return html`<select id=${name} name=${name} aria-describedby=${hint}>
      <option value="">${emptyChoice(schema)}</option>
      ${choices.filter((choice) => choice !== String(schema.default)).map(option)}
    </select>`;
  }
  if (schema.maxLength > 1000) {
    return html`<textarea id=${name} name=${name} aria-describedby=${hint} rows="2" .value=${value}></textarea>`;
  }
  const placeholder = placeholderOf(schema);
  return html`<input id=${name} name=${name} aria-describedby=${hint} value=${value} placeholder=${placeholder} />`;
}

const field = (name, schema, value = "") => html`
  <div class="field">
    <label for=${name}>${words(name)}</label>${input(name, schema, value)}
    <span id="hint-${name}" class="muted small">${schema.description.replaceAll("`", "")}</span>
  </div>
`;

// Back returns to this entry of the history. The address is no place for it, since a prompt may hold a secret.
function remember() {
  const form = document.querySelector("#settings");
  if (!form) return;
  const filled = [...new FormData(form)].filter(([, typed]) => typed);
  history.replaceState({ ...history.state, settings: Object.fromEntries(filled) }, "");
}

function onInput() {
  remember();
  refreshPreview();
}

async function settingsOf(runId) {
  const { request } = await get(path`agentgym/train/config/${runId}`, { raw: true });
  const { plan } = await get(path`agentgym/train/status/${runId}`);
  const chosen = Object.entries(request).filter(([name]) => !(NOT_REPEATED.includes(name) || name in (plan?.settings ?? {})));
  return Object.fromEntries(chosen.map(([name, value]) => [name, text(value)]));
}

// A mistyped name would wait for a worker that knows it, so a name is typed only if it must be.
function environmentField(environments, chosen) {
  if (!environments || state.typesName)
    return html`<input id="environment" name="environment" required placeholder="fetch, or reasoning-gym.chain_sum" .value=${chosen} />`;
  const names = [...new Set(["", ...environments.map(({ name }) => name), chosen, ANOTHER])];
  const option = (name) => html`<option value=${name} .selected=${name === chosen}>${name || "choose one"}</option>`;
  const choose = ({ target }) => {
    state.typesName = target.value === ANOTHER;
    replaceQuery({ environment: state.typesName ? null : target.value });
    redraw();
  };
  return html`
    <select id="environment" name="environment" required @change=${choose}>${names.map(option)}</select>
    <span class="muted small">${environments.find(({ name }) => name === chosen)?.description}</span>
  `;
}

function runForm({ environments, worker_answered: answered }, { properties }, query, typedName) {
  const names = Object.keys(properties).filter((name) => !LEFT_OUT.includes(name));
  const first = [...new Set([...SHOWN_FIRST, ...names.filter((name) => name in query)])];
  const more = names.filter((name) => !first.includes(name));
  const schemaOf = (name) => withoutNull(properties[name]);
  const fits = (name) => names.includes(name) && (choicesOf(schemaOf(name))?.includes(query[name]) ?? true);
  const unused = Object.keys(query).filter((name) => name !== "environment" && !fits(name));
  const fields = (some) => some.map((name) => field(name, schemaOf(name), query[name]));
  const failure = state.unsure ? "It may have started. Trying again is safe." : "Not started.";
  return html`
    <form id="settings" @input=${onInput} @submit=${submitHandler(state, start(properties))}>
      ${when(!answered, () => callout("warn", "No worker answers.", "The run will wait for one."))}
      ${when(unused.length, () => callout("warn", "The link has what this form can't take:", unused.join(", ")))}
      <div class="fields">
        <div class="field">
          <label for="environment">environment</label>
          ${environmentField(answered ? environments : null, query.environment ?? typedName ?? "")}
        </div>
        ${fields(first)}
      </div>
      ${folded("More settings", html`<div class="fields">${fields(more)}</div>`)}
      ${planPreview()}
      ${when(state.error, () => callout("bad", failure, state.error))}
      <button class="primary" aria-disabled=${Boolean(state.busy)}>Start the run</button>
    </form>
  `;
}

export const startPage = {
  title: () => "Start a run",
  isStatic: ([listing]) => listing.worker_answered,
  async load({ query: { like, environment, ...linked } }) {
    const key = JSON.stringify([like, linked]);
    if (state.filledIn?.key === key) remember();
    else state.filledIn = { key, values: history.state?.settings ?? (like ? await settingsOf(like) : linked) };
    const listing = await get("agentgym/environments");
    const schema = await getCached("internal/dashboard/request-schema");
    startPreview(() => {
      const form = document.querySelector("#settings");
      return form ? requestOf(new FormData(form), schema.properties) : {};
    });
    const typedName = document.querySelector("input#environment")?.value || undefined;
    return [listing, schema, state.filledIn, typedName];
  },
  leave() {
    state = {};
    forgetUpload();
    forgetPreview();
  },
  view: ([listing, schema, { key, values }, typedName], { query }) => html`
    ${heading("Start a run", ABOUT)}
    ${section("Your own tasks", uploadForm(listing))}
    ${section(
      "Settings",
      keyed(key, runForm(listing, schema, { ...values, environment: query.environment ?? values.environment }, typedName)),
    )}
  `,
};
