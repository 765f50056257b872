// Replays an episode turn by turn, or two of one task side by side.

import { getCached, path } from "../api.js";
import { count, number, signed, text, words } from "../format.js";
import { callout, facts, folded, heading, outcome, raw, runLink, when } from "../parts.js";
import { clampedInteger, currentRoute, redraw, replaceQuery } from "../route.js";
import { html } from "../vendor/lit-html.js";

const TURN_MS = 1200;
const SPEAKERS = { assistant: "Agent", user: "Environment", tool: "Tool result", system: "System prompt" };
const ENDINGS = {
  invalid_action: "a reply that was no valid action",
  unfinished: "a reply that was cut off, or never closed its reasoning",
  horizon: "the turn limit",
  repeating: "the same turn, again and again",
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
  replaceQuery({ turn });
  redraw();
}

function play(turns) {
  const advance = (turn) => {
    if (turn >= turns) stop();
    replaceQuery({ turn });
    redraw();
  };
  const currentTurn = () => clampedInteger(currentRoute().query.turn, 0, turns, turns);
  playing = setInterval(() => advance(currentTurn() + 1), TURN_MS);
  advance(currentTurn() < turns ? currentTurn() : 0);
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

const toolCall = (call) => html`<pre class="call"><strong>${call.name}</strong>(${text(call.arguments)})</pre>`;

const reasoningView = (reasoning) =>
  html`<div class="reasoning"><span class="small">Reasoning</span>${raw(reasoning)}</div>`;

const isPrompt = (message) => message.turn === 0 && message.role === "user";

function messageView(message) {
  const { role, turn, reward, reasoning, calls } = message;
  const speaker = isPrompt(message) ? "Prompt" : (SPEAKERS[role] ?? role);
  return html`
    <li class="message ${role === "assistant" ? "own" : ""} ${role === "system" ? "system" : ""}">
      <div class="spread small muted">
        <span>${speaker}${message.is_reply ? `, turn ${turn}` : ""}</span>
        ${when(reward != null, () => html`<span class="reward">reward ${signed(reward)}</span>`)}
      </div>
      ${when(reasoning, () => reasoningView(reasoning))}
      ${when(message.text, () => raw(message.text))} ${calls.map(toolCall)}
      ${when(!message.text && !calls.length, () => html`<span class="muted">(nothing)</span>`)}
    </li>
  `;
}

const messageList = (messages) => html`<ol class="messages">${messages.map(messageView)}</ol>`;

const toolView = (tool) => html`
  <p><strong>${tool.function?.name}</strong> <span class="muted">${tool.function?.description}</span></p>
  ${raw(tool.function?.parameters ?? tool)}
`;

function conversationView({ tools, messages }, index, turn) {
  const shown = messages.filter((message) => message.turn <= turn);
  // Between the system prompt and the task itself lie worked examples, which are long and the same each time.
  const afterSystem = shown.findIndex((message) => message.role !== "system");
  const taskIndex = shown.findLastIndex(isPrompt);
  const system = shown.slice(0, Math.max(afterSystem, 0));
  const examples = taskIndex > afterSystem ? shown.slice(afterSystem, taskIndex) : [];
  const examplesTitle = `Examples and history: ${count(examples.length, "message")}`;
  const toolNames = tools.map((tool) => tool.function?.name ?? tool.type);
  return html`
    ${when(index, () => html`<h3>Conversation ${index + 1}</h3>`)}
    ${when(tools.length, () => folded(`Tools: ${toolNames.join(", ")}`, tools.map(toolView)))}
    ${messageList(system)} ${when(examples.length, () => folded(examplesTitle, messageList(examples)))}
    ${messageList(shown.slice(system.length + examples.length))}
  `;
}

const rewardParts = (rewards) =>
  Object.entries(rewards)
    .map(([name, value]) => `${words(name)} ${number(value)}`)
    .join(", ");

const errorTitle = ({ reward }) => (reward == null ? "It met an outage, and is not scored." : "A reply caused an error.");

const judgementView = ({ model, marks }) => html`
  <h3>Judged by ${model}</h3>
  ${facts(marks.map(({ title, score, reason }) => [title, `${number(score)} of 10. ${reason}`]))}
`;

const ending = (episode) => html`
  ${when(episode.error, () => callout("warn", errorTitle(episode), episode.error))}
  ${facts([
    ["Expected", episode.answer],
    ["Reward", episode.reward == null ? null : number(episode.reward)],
    ["Before weighting", rewardParts(episode.reward_parts) || null],
    ["Ended by", ENDINGS[episode.ending]],
    ["Final output", episode.final_output && raw(episode.final_output)],
  ])}
  ${when(episode.judgement, () => judgementView(episode.judgement))}
  ${when(Object.keys(episode.task).length, () => folded("The task's data", raw(episode.task)))}
  ${when(Object.keys(episode.metadata).length, () => folded("Metadata", raw(episode.metadata)))}
`;

function episodeView(episode, turn) {
  const events = Object.values(episode.events);
  const title = events.length ? count(events.length, "event") : episode.occasion;
  return html`
    <section class="card episode" aria-label=${title}>
      <header><h2>${title}</h2>${when(turn >= episode.turns, () => outcome(episode))}</header>
      ${episode.conversations.map((conversation, index) => conversationView(conversation, index, turn))}
      <ol class="messages">${events.map((event) => html`<li class="message">${raw(event)}</li>`)}</ol>
      ${when(turn >= episode.turns, () => ending(episode))}
    </section>
  `;
}

function view(episodes, { query }) {
  const [{ environment, run_id: run, own_run: own, task_id: task }] = episodes;
  const turns = Math.max(...episodes.map((episode) => episode.turns));
  const turn = clampedInteger(query.turn, 0, turns, turns);
  const runPart = when(run, () => html`${own ? runLink(run) : run} · `);
  const about = html`${runPart}${environment && `${environment} · `}task ${task}`;
  return html`
    ${heading(episodes.length > 1 ? "One task, twice" : "Episode", about)} ${when(turns, () => controls(turn, turns))}
    <div class=${episodes.length > 1 ? "halves" : "column"}>${episodes.map((episode) => episodeView(episode, turn))}</div>
  `;
}

export const episodePage = {
  title: () => "Episode",
  isStatic: () => true,
  load: ({ parts, query: { run } }) =>
    Promise.all(parts.slice(1).map((id) => getCached(path`internal/dashboard/episodes/${id}`, { run }))),
  leave: stop,
  view,
};
