// A page that is one list. The reply has its rows under the last part of `url`.

import { get } from "../api.js";
import { heading, PAGE_SIZE, paged, section } from "../parts.js";
import { html } from "../vendor/lit-html.js";

export const listPage = ({ title, about, url, columns, none }) => ({
  title: () => title,
  load: ({ query }) => get(url, { before: query.before, limit: PAGE_SIZE + 1 }),
  view: (reply) => html`
    ${heading(title, about)} ${section("Newest first", paged(columns, reply[url.split("/").at(-1)], none))}
  `,
});
