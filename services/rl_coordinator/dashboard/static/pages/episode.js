// Replays an episode turn by turn, or two of one task side by side.

import { getOnce, path } from "../api.js";
import { count, number, signed, text, words } from "../format.js";
import { callout, facts, folded, heading, outcome, raw, runLink, when } from "../parts.js";
import { adjust, currentRoute, redraw, whole } from "../route.js";
import { html } from "../vendor/lit-html.js";

const TURN_MS = 1200;
const SPEAKERS = { assistant: "Agent", user: "Environment", tool: "Tool result", system: "System prompt" };
const ENDINGS = {
  invalid_action: "a reply that was no valid action",
  unfinished: "a reply that was cut off, or never closed its reasoning",
  horizon: "the turn limit",
  context_full: "the end of the model's context",
  timeout: "a timeout",
};

let playing = null;

function stop() {
  clearInterval(playing);
  playing = null;
}

function goTo(turn) {
  stop();
  adjust({ turn });
  redraw();
}

function play(turns) {
  const advance = (turn) => {
    if (turn >= turns) stop();
    adjust({ turn });
    redraw();
  };
  const at = () => whole(currentRoute().query.turn, 0, turns, turns);
  playing = setInterval(() => advance(at() + 1), TURN_MS);
  advance(at() < turns ? at() : 0);
}

// The buttons are never disabled, which would take the keyboard's focus away.
const controls = (turn, turns) => html`
  <div class="card player" role="group" aria-label="Replay">
    <button class="primary" @click=${() => (playing ? goTo(turn) : play(turns))}>${playing ? "Pause" : "Replay"}</button>
    <button aria-label="Previous turn" @click=${() => goTo(Math.max(turn - 1, 0))}>←</button>
    <button aria-label="Next turn" @click=${() => goTo(Math.min(turn + 1, turns))}>→</button>
    <label class="slider">
      <span aria-live="polite">Turn ${turn} of ${turns}</span>
      <input type="range" min="0" max=${turns} .value=${turn} @input=${(event) => goTo(event.target.value)} />
    </label>
  </div>
`;

const call = ({ name, arguments: given }) => html`<pre class="call"><strong>${name}</strong>(${text(given)})</pre>`;

function message(one) {
  const speaker = one.turn === 0 && one.role === "user" ? "Prompt" : (SPEAKERS[one.role] ?? one.role);
  return html`
    <li class="message ${one.role === "assistant" ? "own" : ""} ${one.role === "system" ? "system" : ""}">
      <div class="spread small muted">
        <span>${speaker}${one.is_reply ? `, turn ${one.turn}` : ""}</span>
        ${when(one.reward != null, () => html`<span class="reward">reward ${signed(one.reward)}</span>`)}
      </div>
      ${when(one.reasoning, () => html`<div class="reasoning"><span class="small">Reasoning</span>${raw(one.reasoning)}</div>`)}
      ${when(one.text, () => raw(one.text))} ${one.calls.map(call)}
      ${when(!one.text && !one.calls.length, () => html`<span class="muted">(nothing)</span>`)}
    </li>
  `;
}

const tool = (one) => html`
  <p><strong>${one.function?.name}</strong> <span class="muted">${one.function?.description}</span></p>
  ${raw(one.function?.parameters ?? one)}
`;

function thread({ tools, messages }, index, turn) {
  const list = (some) => html`<ol class="messages">${some.map(message)}</ol>`;
  const said = messages.filter((one) => one.turn <= turn);
  // Between the system prompt and the task itself lie worked examples, which are long and the same each time.
  const first = said.findIndex((one) => one.role !== "system");
  const last = said.findLastIndex((one) => one.turn === 0 && one.role === "user");
  const opening = said.slice(0, Math.max(first, 0));
  const earlier = last > first ? said.slice(first, last) : [];
  return html`
    ${when(index, () => html`<h3>Conversation ${index + 1}</h3>`)}
    ${when(tools.length, () => folded(`Tools: ${tools.map((one) => one.function?.name ?? one.type).join(", ")}`, tools.map(tool)))}
    ${list(opening)} ${when(earlier.length, () => folded(`Examples and history: ${count(earlier.length, "message")}`, list(earlier)))}
    ${list(said.slice(opening.length + earlier.length))}
  `;
}

const parts = (rewards) =>
  Object.entries(rewards)
    .map(([name, value]) => `${words(name)} ${number(value)}`)
    .join(", ");

const ending = (episode) => html`
  ${when(episode.error, () => callout("warn", episode.reward == null ? "It met an outage, and is not scored." : "A reply caused an error.", episode.error))}
  ${facts([
    ["Expected", episode.answer],
    ["Reward", episode.reward == null ? null : number(episode.reward)],
    ["Before weighting", parts(episode.reward_parts) || null],
    ["Ended by", ENDINGS[episode.ending]],
    ["Final output", episode.final_output && raw(episode.final_output)],
  ])}
  ${when(Object.keys(episode.task).length, () => folded("The task's data", raw(episode.task)))}
  ${when(Object.keys(episode.metadata).length, () => folded("Metadata", raw(episode.metadata)))}
`;

function transcript(episode, turn) {
  const events = Object.values(episode.events);
  const title = events.length ? count(events.length, "event") : episode.occasion;
  return html`
    <section class="card transcript" aria-label=${title}>
      <header><h2>${title}</h2>${when(turn >= episode.turns, () => outcome(episode))}</header>
      ${episode.threads.map((one, index) => thread(one, index, turn))}
      <ol class="messages">${events.map((event) => html`<li class="message">${raw(event)}</li>`)}</ol>
      ${when(turn >= episode.turns, () => ending(episode))}
    </section>
  `;
}

function view(episodes, { query }) {
  const [{ environment, run_id: run, own_run: own, task_id: task }] = episodes;
  const turns = Math.max(...episodes.map((episode) => episode.turns));
  const turn = whole(query.turn, 0, turns, turns);
  const about = html`${when(run, () => html`${own ? runLink(run) : run} · `)}${environment && `${environment} · `}task ${task}`;
  return html`
    ${heading(episodes.length > 1 ? "One task, twice" : "Episode", about)} ${when(turns, () => controls(turn, turns))}
    <div class=${episodes.length > 1 ? "halves" : "column"}>${episodes.map((one) => transcript(one, turn))}</div>
  `;
}

export const episodePage = {
  title: () => "Episode",
  still: true,
  load: ({ parts }) => Promise.all(parts.slice(1).map((id) => getOnce(path`internal/dashboard/episodes/${id}`))),
  leave: stop,
  view,
};
