// The forms that start a run and upload tasks. The fields come from the request's own schema.

import { get, getOnce, path, post, queryString, send } from "../api.js";
import { number, text, words } from "../format.js";
import { callout, folded, heading, section, when } from "../parts.js";
import { adjust, link, submitting } from "../route.js";
import { html, nothing } from "../vendor/lit-html.js";

const FIRST = ["base_model", "algorithm", "steps", "worked_examples", "warm_start", "publish", "training_run_id"];
const LEFT_OUT = ["environment", "num_epochs", "timestamp"];

let starting = {};
let uploading = {};

const plain = (schema) => ({ ...schema.anyOf?.[0], ...schema });

function read(name, typed, { type }) {
  if (type === "string") return typed;
  try {
    return JSON.parse(typed);
  } catch {
    const numeric = ["integer", "number"].includes(type);
    if (numeric && Number.isFinite(Number(typed))) return Number(typed); // such as .5
    throw new Error(`${name}: must be ${numeric ? "a number, such as 0.5 or 4e-4" : "JSON"}.`);
  }
}

const start = (properties) => async (form) => {
  const given = [...form].map(([name, typed]) => [name, typed.trim()]).filter(([, typed]) => typed);
  const request = given.map(([name, typed]) => [name, read(name, typed, plain(properties[name]))]);
  const run = await post("agentgym/train/start", Object.fromEntries(request));
  location.assign(link(["runs", run.run_id]));
};

// An empty field leaves the setting to the mesh.
function field(name, schema, value = "") {
  const { type, description, maxLength, default: usual } = schema;
  const choices = type === "boolean" ? ["true", "false"] : schema.enum;
  const option = (choice) => html`<option ?selected=${choice === value}>${choice}</option>`;
  const hint = `hint-${name}`;
  const input = choices
    ? html`<select id=${name} name=${name} aria-describedby=${hint}>
        <option value="">${usual == null ? "any" : `${usual} (default)`}</option>
        ${choices.map(option)}
      </select>`
    : maxLength > 1000
      ? html`<textarea id=${name} name=${name} aria-describedby=${hint} rows="2" .value=${value}></textarea>`
      : html`<input id=${name} name=${name} aria-describedby=${hint} value=${value} placeholder=${usual == null ? nothing : text(usual)} />`;
  return html`
    <div class="field">
      <label for=${name}>${words(name)}</label>${input}
      <span id=${hint} class="muted small">${description.replaceAll("`", "")}</span>
    </div>
  `;
}

function runForm({ environments, worker_answered: answered }, { properties }, query) {
  const names = Object.keys(properties).filter((name) => !LEFT_OUT.includes(name));
  const first = [...new Set([...FIRST, ...names.filter((name) => name in query)])];
  const fields = (some) => some.map((name) => field(name, plain(properties[name]), query[name]));
  const offered = (one) => html`<option value=${one.name}>${one.description}</option>`;
  return html`
    <form @submit=${submitting(starting, start(properties))}>
      ${when(!answered, () => callout("warn", "No worker answers.", "The run will wait for one."))}
      <div class="fields">
        <div class="field">
          <label for="environment">environment</label>
          <input id="environment" name="environment" list="environments" required autocomplete="off" .value=${query.environment ?? ""} />
          <datalist id="environments">${environments.map(offered)}</datalist>
          <span class="muted small">What to train in${environments.length ? ":" : ", such as fetch."} ${environments.map((one) => one.name).join(", ")}</span>
        </div>
        ${fields(first)}
      </div>
      ${folded("More settings", html`<div class="fields">${fields(names.filter((name) => !first.includes(name)))}</div>`)}
      ${when(starting.error, () => callout("bad", "Not started.", starting.error))}
      <button class="primary" aria-disabled=${Boolean(starting.busy)}>Start the run</button>
    </form>
  `;
}

async function upload(form) {
  uploading.done = null;
  const { file, name: typed, ...options } = Object.fromEntries(form);
  const name = typed.trim() || file.name.split(".")[0].replace(/[^\w-]+/g, "-").replace(/^[-_]+|-+$/g, "") || "tasks";
  uploading.done = { name, ...(await send("PUT", path`agentgym/tasks/${name}` + queryString(options), file)) };
  adjust({ environment: name });
}

function uploaded({ name, sizes, scorer, replaced, notes }) {
  const split = Object.entries(sizes).map(([split, size]) => `${number(size)} ${split}`);
  const title = `The tasks are ${replaced ? "replaced" : "stored"} as ${name}.`;
  return callout("good", title, [`${split.join(", ")}; scored by ${scorer}.`, ...notes].join(" "));
}

const uploadForm = ({ scorers }) => html`
  <form @submit=${submitting(uploading, upload)}>
    <p class="muted">A CSV, JSON or Parquet file with a prompt and an answer in each row becomes an environment.</p>
    <div class="fields">
      <label class="field">file <input type="file" name="file" required /></label>
      <label class="field">name <input name="name" placeholder="the file's" /></label>
      <label class="field">prompt column <input name="prompt_column" placeholder="found by its name" /></label>
      <label class="field">answer column <input name="answer_column" placeholder="found by its name" /></label>
      <label class="field">
        scorer
        <select name="scorer">
          <option value="">what suits the answers</option>
          ${scorers.map((scorer) => html`<option>${scorer}</option>`)}
        </select>
      </label>
    </div>
    ${when(uploading.error, () => callout("bad", "Not stored.", uploading.error))}
    <div role="status">${when(uploading.done, () => uploaded(uploading.done))}</div>
    <button aria-disabled=${Boolean(uploading.busy)}>Upload the tasks</button>
  </form>
`;

export const startPage = {
  title: () => "Start a run",
  still: true,
  load: () => Promise.all([get("agentgym/environments"), getOnce("internal/dashboard/request-schema")]),
  leave: () => ([starting, uploading] = [{}, {}]),
  view: ([offer, schema], { query }) => html`
    ${heading("Start a run", "Only the environment is required.")}
    ${section("Settings", runForm(offer, schema, query))} ${section("Your own tasks", uploadForm(offer))}
  `,
};
