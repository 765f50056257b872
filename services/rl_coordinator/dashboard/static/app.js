// The shell: it finds the page for the address, loads its data again every two seconds, and asks for the token.
// A page has `title(route)`, `load(route)` and `view(data, route)`, and may have `leave()`.
// A page whose data may never change again has `isStatic(data)`.

import { ApiError, hasToken, NoResponse, setToken } from "./api.js";
import { agentPage } from "./pages/agent.js";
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
  ["agents", [agentsPage, agentPage]],
  ["populations", [populationsPage, populationPage]],
  ["publications", [publicationsPage]],
  ["rejected", [rejectedPage]],
  ["start", [startPage]],
]);
const MENU = ["", "runs", "episodes", "agents", "populations", "publications", "rejected"];
const missingPage = {
  title: () => "Not found",
  load: () => Promise.reject(new ApiError("There is no such page.", 404)),
};

let shown = {}; // page, route, data and error
let notice;
let turnedPage; // the section whose pager was clicked
let pollTimer;
let latestLoad = 0; // the result of an older load is dropped

const needsToken = (error) => error?.status === 401;

function pageAt({ parts: [section = "", ...rest] }) {
  return PAGES.get(section)?.[rest.length] ?? missingPage;
}

async function load() {
  clearTimeout(pollTimer);
  const thisLoad = ++latestLoad;
  const route = currentRoute();
  const page = pageAt(route);
  const moved = route.where !== shown.route?.where;
  if (moved) {
    shown.page?.leave?.();
    shown = { page, route, wantsFocus: Boolean(shown.page), error: needsToken(shown.error) ? shown.error : null };
    document.title = `${page.title(route)} · evomesh`;
    draw();
    scrollTo(0, 0);
  }
  const overdue = setTimeout(() => {
    if (thisLoad !== latestLoad) return;
    shown.error = new NoResponse();
    draw();
  }, OVERDUE_MS);
  const result = await page.load(route).then(
    (data) => ({ data, route, error: null }),
    (error) => ({ error }),
  );
  clearTimeout(overdue);
  if (thisLoad !== latestLoad) return;
  Object.assign(shown, result);
  const keepsPolling = result.error ? !needsToken(result.error) : !page.isStatic?.(result.data);
  if (keepsPolling) pollTimer = setTimeout(poll, POLL_MS);
  draw();
  if (needsToken(result.error)) document.querySelector("#token").focus();
  else if (shown.wantsFocus) restorePosition(history.state);
  else if (turnedPage?.getBoundingClientRect().top < 0) turnedPage.scrollIntoView();
  shown.wantsFocus = false;
  turnedPage = null;
}

const focusContent = () => document.querySelector("h1")?.focus({ preventScroll: true });

// After Back, the reader is where they were. The position is saved on each click.
function restorePosition(saved) {
  const clickedLink = saved?.link && [...document.querySelectorAll("main a")].find((anchor) => anchor.hash === saved.link);
  if (clickedLink) clickedLink.focus({ preventScroll: true });
  else focusContent();
  if (saved?.scroll) requestAnimationFrame(() => scrollTo(0, saved.scroll));
}

function poll() {
  if (document.hidden) pollTimer = setTimeout(poll, POLL_MS / 4);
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

function errorCallout(error, hasData) {
  const isTransient = error.status >= 500;
  if (!isTransient) return callout("bad", error.message, "");
  return callout("bad", error.message, hasData ? "Trying again. What follows may be old." : "Trying again.");
}

function content({ page, route, data, error }) {
  if (needsToken(error)) return tokenForm();
  const problem = when(error, () => errorCallout(error, Boolean(data)));
  try {
    if (data) return html`${problem}${page.view(data, route)}`;
  } catch (viewError) {
    reportError(viewError);
    return html`${heading(page.title(route))}${callout("bad", "This page can't be shown.", viewError.message)}`;
  }
  return error ? html`${heading(page.title(route))}${problem}` : html`<p class="muted loading">Loading…</p>`;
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
        ${when(hasToken() && !needsToken(shown.error), () => html`<button @click=${signOut}>Sign out</button>`)}
        <a class="button primary" href="#/start">Start a run</a>
      </div>
    </header>
    <main class=${shown.data && shown.error?.status >= 500 ? "stale" : ""}>${content(shown)}</main>
    <div class="notice" role="status">${when(notice, () => callout(notice.tone, notice.message, ""))}</div>
  `;
  render(view, document.querySelector("#app"));
}

history.scrollRestoration = "manual";
addEventListener("click", ({ target }) => {
  const anchor = target.closest("a");
  if (anchor) history.replaceState({ ...history.state, scroll: scrollY, link: anchor.hash }, "");
  turnedPage = target.closest(".pager") && anchor?.closest("section");
});
addEventListener("hashchange", load);
addEventListener("redraw", draw);
addEventListener("done", ({ detail }) => {
  notice = detail;
  focusContent(); // the button that did it is about to go
  setTimeout(() => {
    if (notice !== detail) return; // a newer notice has replaced it
    notice = null;
    draw();
  }, NOTICE_MS);
  load();
});
load();
