// One agent's traffic: live scores by model, the canary's test, and the worst calls, which a person can correct.

import { ApiError, get, path, post } from "../api.js";
import { count, number, percent, text, wholePercent } from "../format.js";
import { badge, callout, empty, heading, PAGE_SIZE, raw, runLink, section, table, tile, timeAgo, when } from "../parts.js";
import { announce, confirmHandler, submitHandler } from "../route.js";
import { repeat } from "../vendor/directives/repeat.js";
import { html } from "../vendor/lit-html.js";
import { listSection, rollbackButton } from "./agents.js";
import { chatSection, clearChat, SOURCE } from "./chat.js";

const SPEAKERS = { assistant: "Model", user: "User", tool: "Tool result", system: "System prompt" };

let forms = new Map(); // `busy` and `error`, by the call's id
let held = null; // the worst calls while someone types, so that the one in hand stays

const interval = ({ score, low, high }) => (score == null ? "" : `${percent(low)} to ${percent(high)}`);

function versions(agent, traffic) {
  const role = ({ run_id: run }) =>
    run === agent.champion ? badge("champion") : when(run === agent.canary?.run_id, () => badge("canary"));
  const columns = [
    ["Model", (version) => html`${runLink(version.run_id)} ${role(version)}`, "name"],
    ["Calls", (version) => number(version.calls), "numeric"],
    ["Rated episodes", ({ rating }) => number(rating.episodes), "numeric"],
    ["Live score", ({ rating }) => html`${percent(rating.score)} <div class="muted small">${interval(rating)}</div>`, "numeric"],
    ["Last call", (version) => timeAgo(version.last_call_at), "numeric"],
  ];
  const none = agent.improvement
    ? empty("No calls yet", `Give your application this mesh's /v1 as its base URL, and ${agent.environment} as its model.`)
    : empty("Its calls are not recorded", "To record them, and learn from their feedback:", `evomesh improve ${agent.environment}`);
  const rows = traffic.versions.map((version) => ({ ...version, id: version.run_id }));
  const aside = when(rows.length, () => html`<span class="muted">Feedback: ${number(traffic.feedback)}</span>`);
  return section("Traffic", rows.length ? table(columns, rows) : none, aside);
}

const meter = (label, share) =>
  html`<span class="progress"><progress aria-label=${label} value=${share}></progress>${wholePercent(share)}</span>`;

function canarySection({ canary, environment, base_model }) {
  const decide = (action, done) =>
    confirmHandler(`${action[0].toUpperCase()}${action.slice(1)} ${canary.run_id}?`, async () => {
      await post(`agentgym/champions/${action}`, { environment, base_model });
      return `${canary.run_id} is ${done}.`;
    });
  const side = (label, rating) => tile(label, percent(rating.score), count(rating.episodes, "rated episode"));
  const body = html`
    <p>
      ${runLink(canary.run_id)} gets ${wholePercent(canary.share)} of the episodes.
      ${canary.awaits_approval
        ? "Its promotion waits for your approval."
        : `It ends after ${count(canary.max_episodes, "rated episode")} or ${count(canary.days, "day")} at the latest.`}
    </p>
    <div class="tiles">
      ${side("Canary", canary.challenger)} ${side("Champion", canary.champion)}
      ${tile("Evidence that it is better", meter("Better", canary.evidence_better), "It is promoted at 100%.")}
      ${tile("Evidence that it is worse", meter("Worse", canary.evidence_worse), "It is withdrawn at 100%.")}
    </div>
  `;
  const actions = html`
    ${when(canary.awaits_approval, () => html`<button class="primary" @click=${decide("approve", "promoted")}>Approve</button>`)}
    <button @click=${decide("withdraw", "withdrawn")}>Withdraw</button>
  `;
  return section("Canary", body, actions);
}

const messageView = ({ role, content, tool_calls: calls }) => html`
  <li class="message ${role === "assistant" ? "own" : ""}">
    <span class="small muted">${SPEAKERS[role] ?? role}</span>
    ${when(content, () => raw(content))} ${(calls ?? []).map((call) => html`<pre class="call">${text(call.function)}</pre>`)}
  </li>
`;

const givenView = ({ source, is_judge: isJudge, value, comment }) =>
  html`<p class="small">
    <strong>${isJudge ? "The judge" : source || "A user"}</strong> ${when(value != null, () => `rated it ${number(value)}.`)}
    ${comment}
  </p>`;

function worstCall(call, shown) {
  if (!forms.has(call.id)) forms.set(call.id, {});
  const form = forms.get(call.id);
  const correct = submitHandler(form, async (fields) => {
    await post("agentgym/feedback", { call_id: call.id, correction: fields.get("correction"), source: SOURCE });
    held = null;
    announce("The correction is stored.");
  });
  const { messages } = call.trajectory;
  const earlier = messages.slice(0, -2);
  return html`
    <form class="episode rated" aria-label="Call ${call.id}" @submit=${correct} @input=${() => (held ??= shown)}>
      <div class="small muted">${runLink(call.run_id)} · ${timeAgo(call.created_at)}</div>
      ${when(
        earlier.length,
        () => html`<details>
          <summary>${count(earlier.length, "earlier message")}</summary>
          <ol class="messages">${earlier.map(messageView)}</ol>
        </details>`,
      )}
      <ol class="messages">${messages.slice(-2).map(messageView)}</ol>
      ${call.feedback.map(givenView)}
      <label class="field">The right answer <textarea name="correction" rows="2" required></textarea></label>
      ${when(form.error, () => callout("bad", "Not stored.", form.error))}
      <div class="actions"><button aria-disabled=${Boolean(form.busy)}>Store the correction</button></div>
    </form>
  `;
}

function worstCalls(worst) {
  const isTyping = [...document.querySelectorAll(".rated textarea")].some((field) => field.value);
  if (!isTyping) held = null;
  const shown = held ?? worst;
  const none = empty("Nothing to correct", "Badly rated calls wait here until someone gives the right answer.");
  const calls = repeat(shown, (call) => call.id, (call) => worstCall(call, shown));
  return section("Worst calls", shown.length ? html`<div class="stack">${calls}</div>` : none);
}

function view({ agent, traffic, decisions }) {
  const status = agent.improvement_status;
  return html`
    ${heading(agent.environment, status?.explanation, when(agent.champion, () => rollbackButton(agent)))}
    ${when(status?.score_has_fallen, () => callout("warn", "The live score has fallen.", ""))}
    ${when(agent.canary, () => canarySection(agent))} ${versions(agent, traffic)}
    ${when(agent.champion, () => chatSection(agent))}
    ${when(traffic.versions.length, () => worstCalls(traffic.worst))} ${listSection("decisions", decisions)}
  `;
}

export const agentPage = {
  title: ({ parts }) => parts[1],
  async load({ parts: [, environment], query }) {
    const [{ agents }, traffic, { decisions }] = await Promise.all([
      get("agentgym/agents", { environment }),
      get(path`agentgym/traffic/${environment}`),
      get("agentgym/decisions", { environment, before: query.decisions, waits: query.waits ?? false, limit: PAGE_SIZE + 1 }),
    ]);
    const agent = agents.find((each) => each.improvement) ?? agents.find((each) => each.champion) ?? agents[0];
    if (!agent) throw new ApiError("There is no such agent.", 404);
    return { agent, traffic, decisions };
  },
  leave() {
    forms = new Map();
    held = null;
    clearChat();
  },
  view,
};
