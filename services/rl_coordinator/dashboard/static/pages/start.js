// The form that starts a run. Its fields come from the request's own schema.

import { get, getOnce, path, post } from "../api.js";
import { text, words } from "../format.js";
import { callout, folded, heading, section, when } from "../parts.js";
import { adjust, link, submitting } from "../route.js";
import { keyed } from "../vendor/directives/keyed.js";
import { html, nothing } from "../vendor/lit-html.js";
import { forgetPreview, planPreview, refreshPreview, startPreview } from "./plan.js";
import { forgetUpload, uploadForm } from "./upload.js";

const FIRST = ["base_model", "algorithm", "epochs", "steps", "worked_examples", "warm_start", "publish", "training_run_id"];
const LEFT_OUT = ["environment", "num_epochs", "timestamp"];

let starting = {};

const plain = (schema) => ({ ...schema.anyOf?.[0], ...schema });

const choicesOf = (schema) => (schema.type === "boolean" ? ["true", "false"] : schema.enum);

function read(name, typed, { type }) {
  if (type === "string") return typed;
  try {
    return JSON.parse(typed);
  } catch {
    const numeric = { integer: "a whole number", number: "a number, such as 0.5 or 4e-4" }[type];
    if (numeric && Number.isFinite(Number(typed))) return Number(typed); // such as .5
    throw new Error(`${name}: must be ${numeric ?? "JSON"}.`);
  }
}

// Only what the user has set. The mesh derives the rest.
function requestOf(form, properties) {
  const given = [...form].map(([name, typed]) => [name, typed.trim()]).filter(([, typed]) => typed);
  return Object.fromEntries(given.map(([name, typed]) => [name, read(name, typed, plain(properties[name]))]));
}

const randomId = () => `run-${[...crypto.getRandomValues(new Uint8Array(6))].map((byte) => byte.toString(16).padStart(2, "0")).join("")}`;

const exists = (id) =>
  get(path`agentgym/train/status/${id}`).then(
    () => true,
    (error) => (error.status === 404 ? false : Promise.reject(error)),
  );

// The id is chosen here, so that a second try after a lost answer names the same run.
const start = (properties) => async (form) => {
  const request = requestOf(form, properties);
  const id = request.training_run_id ?? (starting.id ??= randomId());
  if (request.training_run_id && id !== starting.sent && (await exists(id))) {
    throw new Error(`There is a run named ${id} already. Choose another id, or leave it empty.`);
  }
  starting.sent = id;
  const run = await post("agentgym/train/start", { ...request, training_run_id: id });
  location.assign(link(["runs", run.run_id]));
};

// An empty field leaves the setting to the mesh.
function field(name, schema, value = "") {
  const { description, maxLength, default: usual } = schema;
  const derived = !("default" in schema);
  const choices = choicesOf(schema);
  const unset = derived ? "derived" : usual == null ? "any" : `${usual} (default)`;
  const placeholder = derived ? "derived" : usual == null ? nothing : text(usual);
  const option = (choice) => html`<option ?selected=${choice === value}>${choice}</option>`;
  const hint = `hint-${name}`;
  const input = choices
    ? html`<select id=${name} name=${name} aria-describedby=${hint}>
        <option value="">${unset}</option>
        ${choices.filter((choice) => choice !== String(usual)).map(option)}
      </select>`
    : maxLength > 1000
      ? html`<textarea id=${name} name=${name} aria-describedby=${hint} rows="2" .value=${value}></textarea>`
      : html`<input id=${name} name=${name} aria-describedby=${hint} value=${value} placeholder=${placeholder} />`;
  return html`
    <div class="field">
      <label for=${name}>${words(name)}</label>${input}
      <span id=${hint} class="muted small">${description.replaceAll("`", "")}</span>
    </div>
  `;
}

// A mistyped name would wait for a worker that knows it, so it is typed only while none can be asked.
function environmentField(environments, chosen) {
  if (!environments)
    return html`<input id="environment" name="environment" required placeholder="fetch" .value=${chosen} />`;
  const names = [...new Set(["", ...environments.map((one) => one.name), chosen])];
  const option = (name) => html`<option value=${name} .selected=${name === chosen}>${name || "choose one"}</option>`;
  return html`
    <select id="environment" name="environment" required @change=${({ target }) => adjust({ environment: target.value })}>
      ${names.map(option)}
    </select>
    <span class="muted small">${environments.find((one) => one.name === chosen)?.description}</span>
  `;
}

function runForm({ environments, worker_answered: answered }, { properties }, query) {
  const names = Object.keys(properties).filter((name) => !LEFT_OUT.includes(name));
  const first = [...new Set([...FIRST, ...names.filter((name) => name in query)])];
  const fits = (name) => names.includes(name) && (choicesOf(plain(properties[name]))?.includes(query[name]) ?? true);
  const unused = Object.keys(query).filter((name) => name !== "environment" && !fits(name));
  const fields = (some) => some.map((name) => field(name, plain(properties[name]), query[name]));
  return html`
    <form id="settings" @input=${refreshPreview} @submit=${submitting(starting, start(properties))}>
      ${when(!answered, () => callout("warn", "No worker answers.", "The run will wait for one."))}
      ${when(unused.length, () => callout("warn", "The link has what this form can't take:", unused.join(", ")))}
      <div class="fields">
        <div class="field">
          <label for="environment">environment</label>
          ${environmentField(answered ? environments : null, query.environment ?? "")}
        </div>
        ${fields(first)}
      </div>
      ${folded("More settings", html`<div class="fields">${fields(names.filter((name) => !first.includes(name)))}</div>`)}
      ${planPreview()}
      ${when(starting.error, () => callout("bad", starting.unsure ? "It may have started. Trying again is safe." : "Not started.", starting.error))}
      <button class="primary" aria-disabled=${Boolean(starting.busy)}>Start the run</button>
    </form>
  `;
}

export const startPage = {
  title: () => "Start a run",
  still: true,
  async load() {
    const offer = await get("agentgym/environments");
    const schema = await getOnce("internal/dashboard/request-schema");
    startPreview(() => {
      const form = document.querySelector("#settings");
      return form ? requestOf(new FormData(form), schema.properties) : {};
    });
    return [offer, schema];
  },
  leave() {
    starting = {};
    forgetUpload();
    forgetPreview();
  },
  view: ([offer, schema], { query }) => html`
    ${heading("Start a run", "Choose an environment, or make one of a file. What you leave empty is derived, or has a default.")}
    ${section("Your own tasks", uploadForm(offer))} 
    ${section("Settings", keyed(JSON.stringify({ ...query, environment: null }), runForm(offer, schema, query)))}
  `,
};
