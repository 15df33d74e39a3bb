// What each step did to the workspace.

import { h } from "./dom.js";
import { lazy } from "./lazy.js";
import { badge, command, count, empty, moment, pager, story } from "./parts.js";

const LINES = { "+": "good", "-": "bad", "@": "hunk" };

function file(row) {
  return h("div.file", { key: row.path },
    h("header", badge(row.change), h("b.mono", row.path, row.kind === "folder" && "/"), h("span.muted", row.aspects.join(", "))),
    row.binary && h("p.muted", "Not text, or too long to compare."),
    row.lines.length > 0 && h("pre.patch", { tabindex: 0 }, row.lines.map((line) => h("span", { class: LINES[line[0]] }, `${line}\n`))),
    row.more > 0 && h("p.muted", `And ${count(row.more, "more line")}.`));
}

function changes({ rows, start, end, total, size, command: whole }, read) {
  const go = (text, possible, to) => h("button", { "aria-disabled": !possible && "true", onclick: () => possible && read({ start: to }) }, text);
  return [
    rows.map(file),
    total === 0 && h("p.muted", "Only times changed."),
    total > size && h("div.pager",
      h("span.muted", `${start + 1}–${end} of ${count(total, "path")}`), go("Previous", start > 0, start - size), go("Next", end < total, end)),
    command(whole),
  ];
}

export function files(page, route) {
  if (!page.workspace) return h("div.card", empty("No workspace", "This task was started without --workspace or --from."));
  if (!page.total) return h("div.card", empty("No file has changed", "Each step that changes the workspace appears here."));
  const step = ({ n, time, text, expired }) => h("li", { key: n },
    lazy(`tasks/${route.path[1]}/changes`, { n },
      [h("span.n", n), h("span.when", moment(time)), story(text), expired && badge("expired")], changes));
  return [h("ol.card.lines.steps", { "aria-label": "Steps" }, page.rows.toReversed().map(step)), pager(route, page)];
}
