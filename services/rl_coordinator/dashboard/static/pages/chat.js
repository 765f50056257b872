// A chat with an agent's champion. While its calls are recorded, each reply can be rated and corrected.

import { post } from "../api.js";
import { callout, raw, section, when } from "../parts.js";
import { announce, redraw, submitHandler } from "../route.js";
import { html } from "../vendor/lit-html.js";

export const SOURCE = "dashboard";

const newChat = () => ({ turns: [], episode: undefined }); // and `busy` and `error`
let chat = newChat();

export function clearChat() {
  chat = newChat();
}

function startAgain() {
  clearChat();
  redraw();
}

async function ask(model, question, formElement) {
  const asked = chat;
  const history = asked.turns.flatMap((turn) => [{ role: "user", content: turn.question }, turn.message]);
  const messages = [...history, { role: "user", content: question }];
  const request = { model, messages, temperature: 0, metadata: { episode_id: asked.episode } };
  const reply = await post("v1/chat/completions", request);
  asked.episode = reply.episode_id;
  asked.turns.push({ question, id: reply.id, model: reply.model, message: reply.choices[0].message, given: {} });
  formElement.reset();
}

// A report replaces the earlier one, so each holds all that was given.
async function report(turn, changes) {
  const given = { ...turn.given, ...changes };
  await post("agentgym/feedback", { call_id: turn.id, source: SOURCE, ...given });
  turn.given = given;
}

function feedbackControls(turn) {
  const thumb = (value, label) => html`
    <button
      type="button"
      aria-pressed=${turn.given.thumb === value}
      @click=${() => report(turn, { thumb: value, correction: undefined }).then(redraw, (error) => announce(error.message, "bad"))}
    >
      ${label}
    </button>
  `;
  const correct = submitHandler(turn, (fields) => report(turn, { correction: fields.get("correction") }));
  return html`
    <div class="actions">${thumb("up", "Good")} ${thumb("down", "Bad")}</div>
    ${when(
      turn.given.thumb === "down",
      () => html`
        <form class="stack" @submit=${correct}>
          <label class="field">A better reply <textarea name="correction" rows="2" required></textarea></label>
          ${when(turn.error, () => callout("bad", "Not stored.", turn.error))}
          <div class="actions">
            <button>Store it</button> <span role="status">${when(turn.given.correction, () => "Stored.")}</span>
          </div>
        </form>
      `,
    )}
  `;
}

const turnView = (turn) => html`
  <li class="message"><span class="small muted">You</span>${raw(turn.question)}</li>
  <li class="message own">
    <span class="small muted">${turn.model}</span>${raw(turn.message.content ?? "")}
    ${when(chat.episode, () => feedbackControls(turn))}
  </li>
`;

export function chatSection({ environment }) {
  const submit = (event) => submitHandler(chat, (fields) => ask(environment, fields.get("message"), event.target))(event);
  const body = html`
    <div class="episode">
      <ol class="messages" aria-live="polite">${chat.turns.map(turnView)}</ol>
      <form class="stack" @submit=${submit}>
        <label class="field">Message <input name="message" required autocomplete="off" /></label>
        ${when(chat.error, () => callout("bad", "No reply.", chat.error))}
        <div class="actions">
          <button class="primary" aria-disabled=${Boolean(chat.busy)}>${chat.busy ? "Waiting…" : "Send"}</button>
        </div>
      </form>
    </div>
  `;
  return section("Chat", body, when(chat.turns.length, () => html`<button @click=${startAgain}>New chat</button>`));
}
