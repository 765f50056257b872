// The shell: it finds the page for the address, loads its data again every two seconds, and asks for the token.
// A page has `title(route)`, `load(route)` and `view(data, route)`; `still` if its data never changes; and maybe `leave()`.

import { hasToken, NoAnswer, Refusal, setToken } from "./api.js";
import { agentsPage } from "./pages/agents.js";
import { comparePage } from "./pages/compare.js";
import { episodePage } from "./pages/episode.js";
import { episodesPage } from "./pages/episodes.js";
import { meshPage } from "./pages/mesh.js";
import { populationPage, populationsPage } from "./pages/populations.js";
import { publicationsPage } from "./pages/publications.js";
import { rejectedPage } from "./pages/rejected.js";
import { runPage } from "./pages/run.js";
import { runsPage } from "./pages/runs.js";
import { startPage } from "./pages/start.js";
import { wrongPage } from "./pages/wrong.js";
import { callout, heading, when } from "./parts.js";
import { currentRoute } from "./route.js";
import { html, nothing, render } from "./vendor/lit-html.js";

const POLL_MS = 2000;
const OVERDUE_MS = 7000;
const NOTICE_MS = 8000;
// By the first part of the address, and then by how many parts follow.
const PAGES = new Map([
  ["", [meshPage]],
  ["runs", [runsPage, runPage, comparePage]],
  ["wrong", [null, wrongPage]],
  ["episodes", [episodesPage, episodePage, episodePage]],
  ["agents", [agentsPage]],
  ["populations", [populationsPage, populationPage]],
  ["publications", [publicationsPage]],
  ["rejected", [rejectedPage]],
  ["start", [startPage]],
]);
const MENU = ["", "runs", "episodes", "agents", "populations", "publications", "rejected"];
const missingPage = {
  title: () => "Not found",
  load: () => Promise.reject(new Refusal("There is no such page.", 404)),
};

let shown = {}; // page, route, data and error
let notice, timer;
let loads = 0;

async function load() {
  clearTimeout(timer);
  const number = ++loads;
  const route = currentRoute();
  const page = PAGES.get(route.parts[0] ?? "")?.[route.parts.slice(1).length] ?? missingPage;
  const moved = route.where !== shown.route?.where;
  if (moved) {
    shown.page?.leave?.();
    shown = { page, route, wantsFocus: Boolean(shown.page), error: shown.error?.status === 401 ? shown.error : null };
    document.title = `${page.title(route)} · evomesh`;
    draw();
    scrollTo(0, 0);
  }
  const overdue = setTimeout(() => {
    if (number !== loads) return;
    shown.error = new NoAnswer();
    draw();
  }, OVERDUE_MS);
  const result = await page.load(route).then(
    (data) => ({ data, route, error: null }),
    (error) => ({ error }),
  );
  clearTimeout(overdue);
  if (number !== loads) return;
  Object.assign(shown, result);
  if (result.error ? result.error.status !== 401 : !page.still) timer = setTimeout(poll, POLL_MS);
  draw();
  if (result.error?.status === 401) document.querySelector("#token").focus();
  else if (shown.wantsFocus) arrive(history.state);
  shown.wantsFocus = false;
}

const focusContent = () => document.querySelector("h1")?.focus({ preventScroll: true });

// After Back, the reader is where they were: `left` is noted on each click.
function arrive(left) {
  const target = left && [...document.querySelectorAll("main a")].find((one) => one.hash === left.link);
  target ? target.focus({ preventScroll: true }) : focusContent();
  if (left) requestAnimationFrame(() => scrollTo(0, left.scroll));
}

function poll() {
  if (document.hidden) timer = setTimeout(poll, POLL_MS / 4);
  else load();
}

function signIn(event) {
  event.preventDefault();
  setToken(new FormData(event.target).get("token").trim());
  shown.wantsFocus = true;
  load();
}

function signOut() {
  setToken(null);
  location.reload();
}

const tokenForm = () => html`
  <form class="card sign-in" @submit=${signIn}>
    <h1>This mesh needs its token</h1>
    <p class="muted">It is the value of <code>EVOMESH_API_TOKEN</code>. This browser keeps it until you sign out.</p>
    <label class="field">
      Token
      <input id="token" name="token" type="password" required pattern="\\s*[!-~]+\\s*" autocomplete="current-password" />
    </label>
    ${when(hasToken(), () => callout("bad", "That token is wrong.", ""))}
    <button class="primary">Sign in</button>
  </form>
`;

function content({ page, route, data, error }) {
  if (error?.status === 401) return tokenForm();
  const passing = error?.status >= 500;
  const trouble = when(error, () =>
    callout("bad", error.message, passing ? `Trying again.${data ? " What follows may be old." : ""}` : ""),
  );
  try {
    if (data) return html`${trouble}${page.view(data, route)}`;
  } catch (fault) {
    reportError(fault);
    return html`${heading(page.title(route))}${callout("bad", "This page can't be shown.", fault.message)}`;
  }
  return error ? html`${heading(page.title(route))}${trouble}` : html`<p class="muted loading">Loading…</p>`;
}

function draw() {
  const here = shown.route.parts[0] ?? "";
  const entry = (name) =>
    html`<a href="#/${name}" aria-current=${name === here ? "page" : nothing}>${PAGES.get(name)[0].title()}</a>`;
  const view = html`
    <button class="skip" @click=${focusContent}>Skip to the content</button>
    <header class="top">
      <a class="brand" href="#/"><img src="dashboard/static/icon.svg" alt="" width="24" height="24" />evomesh</a>
      <nav aria-label="Main">${MENU.map(entry)}</nav>
      <div class="actions">
        ${when(hasToken() && shown.error?.status !== 401, () => html`<button @click=${signOut}>Sign out</button>`)}
        <a class="button primary" href="#/start">Start a run</a>
      </div>
    </header>
    <main class=${shown.data && shown.error?.status >= 500 ? "stale" : ""}>${content(shown)}</main>
    <div class="notice" role="status">${when(notice, () => callout(notice.tone, notice.words, ""))}</div>
  `;
  render(view, document.querySelector("#app"));
}

history.scrollRestoration = "manual";
addEventListener("click", ({ target }) => {
  if (target.closest("a")) history.replaceState({ scroll: scrollY, link: target.closest("a").hash }, "");
});
addEventListener("hashchange", load);
addEventListener("redraw", draw);
addEventListener("done", ({ detail }) => {
  notice = detail;
  focusContent(); // the button that did it is about to go
  setTimeout(() => notice === detail && ((notice = null), draw()), NOTICE_MS);
  load();
});
load();
