// Pieces that several views use.

import { query } from "./api.js";
import { h } from "./dom.js";

const TONES = {
  good: ["completed", "confirmed", "recovery", "recovered", "added", "ruled_out", "withdrawn"],
  busy: ["running", "attempted", "decision"],
  doubt: ["needs_decision", "completed_with_doubts", "unknown", "question", "approval", "duplicate", "workspace", "held", "asked",
    "stands", "unrecorded", "ending", "doubt", "circles", "unattended", "unmade", "path", "change", "parked", "partly", "needs_a_person", "not_live", "schedule"],
  bad: ["failed", "failure", "crash", "log", "removed", "exposed", "secret"],
  turn: ["rewind", "fork", "rewound", "undone"],
};

export const tone = (word) => Object.keys(TONES).find((name) => TONES[name].includes(word)) ?? "plain";
export const words = (name) => name.replaceAll("_", " ");
// An id such as op-4 keeps its spelling.
export const sentence = (text) => text.replace(/^[a-z](?=[a-z]*( |$))/, (first) => first.toUpperCase());
export const count = (number, noun) => `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;
export const badge = (word) => h("span.badge", { class: tone(word) }, sentence(words(word)));
export const command = (text) => h("code.command", text);
export const taskLink = (id) => h("a.id", { href: `#/tasks/${id}` }, id);
export const empty = (title, ...text) => h("div.empty", h("h2", title), text.map((each) => h("p", each)));
export const problem = (error) => h("p.problem", { role: "alert" }, sentence(error.message));

export function duration(seconds) {
  const [unit, size] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return `${Math.round(Math.max(0, seconds) / size)} ${unit}`;
}

function time(at, text) {
  const date = new Date(at * 1000);
  return h("time", { datetime: date.toISOString(), title: date.toLocaleString() }, text(date));
}

export const ago = (at) => time(at, () => `${duration(Date.now() / 1000 - at)} ago`);
const MOMENT = { month: "short", day: "2-digit", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
export const moment = (at) => time(at, (date) => date.toLocaleString([], MOMENT));

// This view, with some of its parameters changed.
export const link = (route, changes) => `#/${route.path.join("/")}${query({ ...route.query, ...changes })}`;

export function choices(label, options) {
  const option = ([text, href, chosen]) => h("a", { href, "aria-current": chosen && "true" }, text);
  return h("nav.choices", { "aria-label": label }, options.map(option));
}

export function pager(route, { start, end, total, size }) {
  if (end - start === total) return null;
  const go = (text, possible, to) =>
    h("a.button", { href: link(route, possible ? { end: to } : {}), "aria-disabled": !possible && "true" }, text);
  return h("nav.pager", { "aria-label": "Pages" },
    h("span.muted", `${(start + 1).toLocaleString()}–${end.toLocaleString()} of ${total.toLocaleString()}`),
    go("Oldest", start > 0, 0),
    go("Older", start > 0, start),
    go("Newer", end < total, end + size < total ? end + size : null),
    go("Latest", end < total, null));
}

// On a phone each row becomes a block, and each cell shows its column's name.
export function table(columns, rows) {
  const cell = (content, index) => h("td", { "data-label": columns[index] }, h("div", [content]));
  return h("table",
    h("thead", h("tr", columns.map((name) => h("th", { scope: "col" }, name)))),
    h("tbody", rows.map(([key, ...cells]) => h("tr", { key }, cells.map(cell)))));
}

// A line about an operation has two spaces after its name.
export function story(text) {
  const [, subject, rest] = text.match(/^(op-\d+ .*?)  (.*)$/s) ?? [];
  return h("span.text", subject ? [h("b.mono", subject), " ", rest] : text);
}

export function activities(running, beside) {
  const line = (each) => h("li", { key: each.id },
    h("span.pulse"), h("span.mono", h("b", `${each.id} ${each.what} `), each.detail), beside?.(each));
  return running.length > 0 && h("ul.activities", running.map(line));
}
