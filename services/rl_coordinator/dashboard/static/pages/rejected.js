// The messages that a service could not use, and a form to correct a message and send it again.

import { get, path, send } from "../api.js";
import { badge, callout, empty, heading, PAGE_SIZE, paged, raw, section, timeAgo, when } from "../parts.js";
import { announce, link, redraw, submitHandler } from "../route.js";
import { html } from "../vendor/lit-html.js";

const ABOUT =
  "What a service got and could not use. Correct a message, and send it again. A message with a mistyped subject " +
  "reaches no service, so it is not here: “evomesh events send” checks the subject first.";
const NONE = empty("Nothing was rejected", "A message that is not JSON or breaks its schema is kept here for 28 days.");
const UNKNOWN = empty("Not known", "A service that does not answer may hold rejected messages.");

let editing = null; // `message`, `busy` and `error`. It is a copy, so new rows don't shift it.

async function edit(message) {
  try {
    editing = { message: { ...message, ...(await get(path`events/rejected/${message.id}`)) } };
  } catch (error) {
    return announce(error.message, "bad");
  }
  redraw();
  document.querySelector("dialog").showModal();
}

function close() {
  editing = null;
  redraw();
}

const unixLines = (text) => text.replace(/\r\n?/g, "\n"); // a text area rewrites line ends

// Only what was changed is sent: the body may have bytes that are no text.
async function replay(form) {
  const edited = editing;
  const { id, subject, body } = edited.message;
  const topic = form.get("subject").trim();
  const payload = form.get("payload");
  const changes = topic === subject ? [] : [`"topic": ${JSON.stringify(topic)}`];
  if (unixLines(payload) !== unixLines(body)) {
    try {
      JSON.parse(payload);
    } catch (error) {
      throw new Error(`The message is not JSON. ${error.message}`);
    }
    changes.push(`"payload": ${payload}`); // as typed, since JavaScript would round large numbers
  }
  const sent = await send("POST", path`events/rejected/${id}/replay`, `{${changes.join(", ")}}`);
  if (editing === edited) close();
  announce(`It is sent again, as event ${sent.id}.`);
}

const dialog = ({ message, busy, error, unsure }) => html`
  <dialog class="card" aria-label="Replay a message" @close=${close}>
    <form @submit=${submitHandler(editing, replay)}>
      <h2>Replay a message</h2>
      <p class="muted">${message.reason}</p>
      <label class="field">Subject <input name="subject" required value=${message.subject} /></label>
      <label class="field">
        Message
        <textarea name="payload" rows="9" spellcheck="false" autofocus .value=${message.body}></textarea>
      </label>
      <p class="muted small">This is the whole message, with any secrets in it.</p>
      ${when(error, () => callout("bad", unsure ? "It may have been sent. Trying again is safe." : "Not sent.", error))}
      <div class="actions">
        <button class="primary" aria-disabled=${Boolean(busy)}>Send again</button>
        <button type="button" @click=${(event) => event.target.closest("dialog").close()}>Close</button>
      </div>
    </form>
  </dialog>
`;

const replayButton = (message) => html`<button @click=${() => edit(message)}>Replay…</button>`;

const replayed = ({ id }) => html`${badge("replayed")} <a href=${link(["runs"], { replay: id })}>Its runs</a>`;

const COLUMNS = [
  ["When", (message) => timeAgo(message.rejected_at)],
  ["Subject", (message) => html`${message.subject}<div class="muted small">${message.service}</div>`, "name"],
  ["Reason", (message) => html`<p>${message.reason}</p>${raw(message.body)}`, "long"],
  ["Replay", (message) => (message.replayed_as ? replayed(message) : replayButton(message))],
];

export const rejectedPage = {
  title: () => "Rejected",
  load: ({ query }) => get("events/rejected", { before: query.before, limit: PAGE_SIZE + 1 }),
  leave() {
    editing = null;
  },
  view: ({ rejected, unavailable }) => html`
    ${heading("Rejected events", ABOUT)}
    ${unavailable.map((service) => callout("warn", `The ${service} does not answer.`, "Its messages are missing here."))}
    ${section("Newest first", paged(COLUMNS, rejected, unavailable.length ? UNKNOWN : NONE, { cursor: "rejected_at" }))}
    ${when(editing, () => dialog(editing))}
  `,
};
