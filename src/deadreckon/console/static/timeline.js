// A task's events, the latest first.

import { control } from "./controls.js";
import { h } from "./dom.js";
import { lazy } from "./lazy.js";
import { badge, choices, empty, link, moment, pager, sentence, story, tone, words } from "./parts.js";

function summary(line) {
  return [
    h("span.n", line.n),
    h("span.when", line.time && moment(line.time)),
    h("span.kind", sentence(words(line.type))),
    story(line.text),
    line.mark && badge(line.mark),
  ];
}

export function timeline(page, route, { controls, row: { id } }) {
  const offer = (name, values) => controls.includes(name) && control(name, id, values);
  const stored = ({ n }) => (text) => [
    h("pre", { tabindex: 0 }, text),
    n && h("div.actions", offer("rewind", { to: n }), offer("fork", { at: n })),
  ];
  const row = (line) => h("li", { key: line.seq, class: line.mark && `marked ${tone(line.mark)}` },
    lazy(`tasks/${route.path[1]}/event`, { seq: line.seq }, summary(line), stored(line)));
  return [
    h("div.tools",
      choices("Events", [
        ["All events", link(route, { marked: null, end: null }), !route.query.marked],
        ["Notable only", link(route, { marked: 1, end: null }), Boolean(route.query.marked)],
      ]),
      pager(route, page)),
    page.total
      ? h("ol.card.lines", { "aria-label": "Timeline" }, page.rows.toReversed().map(row))
      : h("div.card", empty("Nothing notable", "No crash, recovery, unknown outcome, decision, rewind or fork.")),
  ];
}
