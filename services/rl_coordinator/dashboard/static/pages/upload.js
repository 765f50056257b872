// The form that makes a file of tasks an environment. Choosing a file sends it.

import { path, queryString, send } from "../api.js";
import { number } from "../format.js";
import { callout, when } from "../parts.js";
import { adjust, submitting } from "../route.js";
import { html } from "../vendor/lit-html.js";

const FEW_HELD_OUT = 25;

let state = {}; // `busy`, `error` and `done`

export const forgetUpload = () => (state = {});

const nameOf = (file) =>
  file.name
    .split(".")[0]
    .replace(/[^\w-]+/g, "-")
    .replace(/^[-_]+|-+$/g, "") || "tasks";

const upload = (environments) => async (form) => {
  const { file, name: typed, ...options } = Object.fromEntries(form);
  const name = typed.trim() || nameOf(file);
  const taken = environments.some((one) => one.name === name && ["tasks", "agent"].includes(one.kind));
  if (taken && state.done?.name !== name && !confirm(`Replace the tasks that are stored as ${name}?`)) {
    throw new Error(`There are tasks named ${name} already. Give these another name.`);
  }
  const stored = await send("PUT", path`agentgym/tasks/${name}` + queryString(options), file).catch((error) => {
    // The mesh names the command's flags, which are the fields here.
    throw new Error(error.message.replace(/--([a-z][a-z-]+)/g, (_, flag) => `“${flag.replaceAll("-", " ")}”`));
  });
  state.done = { name, ...stored };
  adjust({ environment: name });
};

function stored({ name, sizes, notes }) {
  const split = Object.entries(sizes).map(([split, size]) => `${number(size)} ${split}`);
  const few = sizes.test < FEW_HELD_OUT ? "So few test tasks can hardly show a gain." : "";
  return callout(
    few ? "warn" : "good",
    `The tasks are stored as ${name}.`,
    [`${split.join(", ")}.`, ...notes, few].join(" "),
  );
}

const input = (name, hint) =>
  html`<label class="field">${name.replace("_", " ")} <input name=${name} placeholder=${hint} /></label>`;

export const uploadForm = ({ environments, scorers }) => html`
  <form @submit=${submitting(state, upload(environments))}>
    <div class="field">
      <input type="file" name="file" aria-label="file" required @change=${({ target }) => target.form.requestSubmit()} />
      <span class="muted small">A CSV, JSON or Parquet file with a prompt and an answer in each row.</span>
    </div>
    ${when(state.error, () => callout("bad", "Not stored.", state.error))}
    <div role="status" ?hidden=${!state.done || Boolean(state.error)}>${when(state.done, () => stored(state.done))}</div>
    <details ?open=${Boolean(state.error)}>
      <summary>How the file is read</summary>
      <div class="fields">
        ${input("name", "from the file's name")} ${input("prompt_column", "found by its header")}
        ${input("answer_column", "found by its header")}
        <label class="field">
          scorer
          <select name="scorer">
            <option value="">what suits the answers</option>
            ${scorers.map((scorer) => html`<option>${scorer}</option>`)}
          </select>
        </label>
        ${input("encoding", "such as cp1251")} ${input("decimal_mark", ". or ,")}
        <div class="field last"><button aria-disabled=${Boolean(state.busy)}>Upload again</button></div>
      </div>
    </details>
  </form>
`;
