// Shows the latest rows of /feed. Tenant names are untrusted input, so they are inserted into the page only as text.

import { subscribe } from "./spoutline.js";

/** @typedef {{tenant: string, start: number, units: number}} Row */

const MAX_ROWS = 200;
const minuteFormat = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

/** The rows by minute and tenant. @type {Map<string, Row>} */
const rows = new Map();
let isDrawScheduled = false;

/** @param {string} id */
const getElement = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {Row} row */
const getKey = (row) => `${row.start} ${row.tenant}`;

/** Keeps the newest `MAX_ROWS` rows, and returns them in display order. */
function trimRows() {
  const sorted = [...rows.values()].sort((a, b) => b.start - a.start || a.tenant.localeCompare(b.tenant));
  for (const row of sorted.splice(MAX_ROWS)) rows.delete(getKey(row));
  return sorted;
}

function drawTable() {
  isDrawScheduled = false;
  const table = /** @type {HTMLTableSectionElement} */ (getElement("rows"));
  table.replaceChildren();
  for (const { tenant, start, units } of trimRows()) {
    const line = table.insertRow();
    const minute = Number.isNaN(new Date(start).getTime()) ? String(start) : minuteFormat.format(start);
    for (const text of [tenant, minute, units.toLocaleString()]) line.insertCell().textContent = text;
  }
  getElement("note").hidden = rows.size > 0 || !getElement("sign-in").hidden;
}

function scheduleDraw() {
  if (!isDrawScheduled) requestAnimationFrame(drawTable);
  isDrawScheduled = true;
}

/** @param {string | null} token */
function connectFeed(token) {
  rows.clear();
  return subscribe("feed?from=latest", {
    token,
    onItem: (/** @type {Row} */ row) => {
      rows.set(getKey(row), row);
      // A hidden tab draws nothing, so the limit is enforced here too.
      if (rows.size > 2 * MAX_ROWS) trimRows();
      scheduleDraw();
    },
    onNotice: ({ notice }) => {
      if (notice === "reset") rows.clear();
      scheduleDraw();
    },
    onStatus: (status, error) => {
      const needsToken = error?.status === 401;
      getElement("status").textContent = needsToken ? (token ? "the token was refused" : "a token is required") : status;
      getElement("sign-in").hidden = !needsToken;
      scheduleDraw();
    },
  });
}

let feed = connectFeed(null);
getElement("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  feed.close();
  feed = connectFeed(/** @type {HTMLInputElement} */ (getElement("token")).value.trim());
});
