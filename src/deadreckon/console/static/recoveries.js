// Charts of recoveries over time, and of their phases, for all tasks.

import { get } from "./api.js";
import { h } from "./dom.js";
import { ago, choices, empty, link, sentence, table, taskLink, tone } from "./parts.js";

const SPANS = { day: "24 hours", week: "7 days", month: "30 days" };
const OUTCOMES = { recovered: "Recovered", asked: "Asked a person", failed: "Failed", unfinished: "Unfinished" };
const PHASES = ["authorization", "replay", "restore", "fallback", "reconcile"];

const seconds = (value) => (value == null ? "–" : value < 1 ? `${(value * 1000).toFixed(value < 0.01 ? 1 : 0)} ms` : `${value.toFixed(1)} s`);
const percent = (share) => `${100 * share}%`;
const chart = (title, ...content) => h("section.card.panel", h("h2", title), content);

function overTime({ outcomes, since, step, bars }) {
  const [top, bottom] = [18, 150];
  const format = step < 86400 ? { weekday: "short", hour: "2-digit", minute: "2-digit", hourCycle: "h23" } : { month: "short", day: "numeric" };
  const label = (bar) => new Date((since + bar * step) * 1000).toLocaleString([], format);
  const stacks = Array.from({ length: bars }, (_, bar) =>
    Object.keys(OUTCOMES).flatMap((name) => outcomes.filter((each) => each.bar === bar && each.outcome === name)));
  const sum = (stack) => stack.reduce((total, each) => total + each.count, 0);
  const unit = (bottom - top) / Math.max(1, ...stacks.map(sum));
  const description = ({ bar, outcome, count }) => `${label(bar)}: ${count} ${OUTCOMES[outcome].toLowerCase()}`;
  const column = (stack, bar) => stack.length > 0 && h("g",
    stack.map((each, index) => h("rect", {
      class: tone(each.outcome), x: percent((bar + 0.12) / bars), width: percent(0.76 / bars),
      y: bottom - unit * sum(stack.slice(0, index + 1)), height: unit * each.count,
    }, h("title", description(each)))),
    h("text", { x: percent((bar + 0.5) / bars), y: bottom - unit * sum(stack) - 5, "text-anchor": "middle" }, sum(stack)));
  const tick = (share, anchor, text) => h("text", { x: percent(share), y: bottom + 18, "text-anchor": anchor }, text);
  return [
    h("svg", { height: bottom + 24, role: "img", "aria-label": stacks.flat().map(description).join("; ") },
      h("line", { x1: 0, x2: "100%", y1: bottom, y2: bottom }),
      stacks.map(column),
      tick(0, "start", label(0)), tick(0.5, "middle", label(bars / 2)), tick(1, "end", "now")),
    h("ul.legend", Object.entries(OUTCOMES).map(([name, text]) => h("li", { class: tone(name) }, text))),
  ];
}

function byPhase(phases, share, text, style) {
  const row = (each, index) => h("g", { transform: `translate(0 ${index * 38})` },
    h("text.name", { y: 13 }, sentence(each.phase)),
    h("text", { x: "100%", y: 13, "text-anchor": "end" }, text(each)),
    h("rect.track", { y: 19, width: "100%", height: 8, rx: 2 }),
    h("rect", { class: style, y: 19, width: percent(share(each) || 0), height: 8, rx: 2 }));
  const description = phases.map((each) => `${each.phase}: ${text(each)}`).join("; ");
  return h("svg", { height: phases.length * 38 - 8, role: "img", "aria-label": description }, phases.map(row));
}

function figures(data) {
  const [totals] = data.totals;
  const phases = PHASES.map((phase) => data.phases.find((each) => each.phase === phase) ?? { phase, count: 0, failed: 0 });
  const slowest = Math.max(...phases.map((each) => each.median ?? 0));
  const failed = (each) => (each.count ? `${each.failed} of ${each.count} failed` : "not run");
  const tiles = { Recoveries: totals.count, Recovered: totals.recovered, "Median time": seconds(totals.median), Longest: seconds(totals.longest) };
  const failure = (each) => [`${each.task}/${each.n}/${each.phase}`, taskLink(each.task), each.phase, each.failure, each.reason, ago(each.time)];
  return h("div.stack",
    h("dl.tiles", Object.entries(tiles).map(([name, value]) => h("div.card", h("dt", name), h("dd", value)))),
    chart("Recoveries over time", overTime(data)),
    h("div.pair",
      chart("Failures by phase", byPhase(phases, (each) => each.failed / each.count, failed, "bad")),
      chart("Median time by phase", byPhase(phases, (each) => each.median / slowest, (each) => seconds(each.median), "busy"))),
    data.failures.length > 0 && h("section.card.failures",
      h("h2", "Latest failures"), table(["Task", "Phase", "Kind", "Reason", "When"], data.failures.map(failure))));
}

export const recoveries = {
  title: () => "Recoveries",
  pause: () => 3000,
  load: (route) => get("charts", route.query),
  render(data, route) {
    const span = ([name, label]) => [label, link(route, { span: name }), name === (route.query.span ?? "day")];
    return [
      h("h1", "Recoveries"),
      h("div.tools", choices("Span", Object.entries(SPANS).map(span))),
      data.totals[0].count || data.failures.length
        ? figures(data)
        : h("div.card", empty("No recoveries in this span", "One is counted when a worker takes a task over after a crash, or has to bring its files back.")),
    ];
  },
};
