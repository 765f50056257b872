// The form that makes files of tasks an environment. Choosing a file uploads all chosen files.

import { path, send } from "../api.js";
import { number } from "../format.js";
import { callout, when } from "../parts.js";
import { replaceQuery, submitHandler } from "../route.js";
import { html } from "../vendor/lit-html.js";

const FEW_HELD_OUT = 25;
// For each file field, its part of an upload.
const PARTS = { tasks: "tasks", validation_file: "validation_file", test_file: "test_file", json_schema: "schema" };
const COLUMN_LISTS = ["prompt_column", "choices_column"];

let state = {}; // `busy`, `error` and `done`
const sources = new Map(); // for each name that was stored from this page, its file's name

export function forgetUpload() {
  state = {};
  sources.clear();
}

const nameOf = (file) =>
  file.name
    .replace(/(\.[a-z]+)?(\.gz)?$/i, "")
    .replace(/[^\w-]+/g, "-")
    .replace(/^[-_]+|-+$/g, "") || "tasks";

// The mesh names the command's flags, which are the fields here.
const withFieldNames = (text) =>
  text
    .replace(/(--prompt-column .+?)(?=\.(?: |$))/g, (flags) => flags.replaceAll(" --prompt-column ", " + "))
    .replace(/--([a-z][a-z-]+)/g, (_, flag) => `“${flag.replaceAll("-", " ")}”`);

function filesIn(form) {
  const files = new FormData();
  for (const [field, file] of form) {
    if (field in PARTS && file.name) files.append(PARTS[field], file);
  }
  return files;
}

function optionsIn(form) {
  const query = new URLSearchParams();
  for (const [option, text] of form) {
    if (option in PARTS || option === "name") continue;
    const values = COLUMN_LISTS.includes(option) ? text.split(" + ") : [text];
    for (const value of values.filter(Boolean)) query.append(option, value);
  }
  return query;
}

// A browser won't read a file that has changed since it was chosen. Choosing it again sends it.
async function requireUnchanged() {
  for (const input of document.querySelectorAll("input[type=file]")) {
    for (const file of input.files) {
      try {
        await file.slice(0, 1).arrayBuffer();
      } catch {
        input.click();
        throw new Error(`${file.name} has changed since you chose it. Choose it again.`);
      }
    }
  }
}

// Otherwise choosing the same file again would be no change.
function forgetChoice({ target }) {
  target.value = "";
}

const upload = (environments) => async (form) => {
  const name = form.get("name").trim() || nameOf(form.get("tasks"));
  const source = form.get("tasks").name;
  const uploaded = environments.filter(({ kind }) => ["tasks", "agent"].includes(kind));
  const taken = sources.has(name) || uploaded.some((environment) => environment.name === name);
  await requireUnchanged();
  if (taken && sources.get(name) !== source && !confirm(`Replace the tasks that are stored as ${name}?`)) {
    throw new Error(`There are tasks named ${name} already. Give these another name.`);
  }
  const url = `${path`agentgym/tasks/${name}`}?${optionsIn(form)}`;
  const stored = await send("PUT", url, filesIn(form)).catch((error) => {
    throw new Error(withFieldNames(error.message));
  });
  sources.set(name, source);
  state.done = { name, ...stored };
  replaceQuery({ environment: name });
};

function storedCallout({ name, sizes, notes }) {
  const split = Object.entries(sizes).map(([split, size]) => `${number(size)} ${split}`);
  const few = sizes.test < FEW_HELD_OUT ? "So few test tasks can hardly show a gain." : "";
  const warned = notes.some((note) => note.includes("Warning:"));
  return callout(
    few || warned ? "warn" : "good",
    `The tasks are stored as ${name}.`,
    [`${split.join(", ")}.`, ...notes.map(withFieldNames), few].join(" "),
  );
}

const input = (name, hint) =>
  html`<label class="field">${name.replace("_", " ")} <input name=${name} placeholder=${hint} /></label>`;

function sendIfReady({ target }) {
  if (target.form.elements.tasks.files.length) target.form.requestSubmit();
}

const heldOutFile = (name) => html`
  <label class="field">
    ${name.replace("_", " ")} <input type="file" name=${name} multiple @click=${forgetChoice} @change=${sendIfReady} />
  </label>
`;

export const uploadForm = ({ environments, scorers }) => html`
  <form @submit=${submitHandler(state, upload(environments))}>
    <div class="field">
      <input type="file" name="tasks" aria-label="file" required multiple @click=${forgetChoice} @change=${sendIfReady} />
      <span class="muted small">CSV, Excel, JSON or Parquet files with a prompt and an answer in each row.</span>
    </div>
    <details>
      <summary>Official splits</summary>
      <p class="muted small">Without these, 20% of the tasks are held out for the test and 10% for validation.</p>
      ${heldOutFile("test_file")} ${heldOutFile("validation_file")}
    </details>
    <details>
      <summary>JSON replies</summary>
      <p class="muted small">With a JSON Schema, every reply is made to fit it, and is scored field by field.</p>
      <label class="field">
        JSON Schema <input type="file" name="json_schema" @click=${forgetChoice} @change=${sendIfReady} />
      </label>
    </details>
    ${when(state.error, () => callout("bad", "Not stored.", state.error))}
    <div role="status" ?hidden=${!state.done || Boolean(state.error)}>
      ${when(state.done, () => storedCallout(state.done))}
    </div>
    <details ?open=${Boolean(state.error)}>
      <summary>How the file is read</summary>
      <div class="fields">
        ${input("name", "from the file's name")} ${input("prompt_column", "found, or such as Body + Question")}
        ${input("answer_column", "found by its header")} ${input("choices_column", "found, or such as A + B + C")}
        <label class="field">
          scorer
          <select name="scorer">
            <option value="">what suits the answers</option>
            ${scorers.map((scorer) => html`<option>${scorer}</option>`)}
          </select>
        </label>
        ${input("header", "if it has none: prompt,answer")} ${input("rows", "such as data.paragraphs.qas")}
        ${input("first_choice", "0 or 1")} ${input("empty_answer", "for rows that have none")}
        ${input("prompts_only", "true, for a judge to score")}
        ${input("encoding", "such as cp1251")} ${input("decimal_mark", ". or ,")}
        ${input("schema_column", "found, or none")} ${input("sheet", "of a workbook")}
        <div class="field last"><button aria-disabled=${Boolean(state.busy)}>Upload again</button></div>
      </div>
    </details>
  </form>
`;
