// The list of tasks.

import { get } from "./api.js";
import { h } from "./dom.js";
import { activities, ago, badge, choices, command, empty, link, pager, table, taskLink } from "./parts.js";

const GROUPS = { all: "All", active: "Active", attention: "Need attention", finished: "Finished" };

function row(task) {
  const now = [activities(task.running), task.reason && h("p.muted.clamp", task.reason)];
  const parent = task.parent && h("p.muted.small", "child of ", taskLink(task.parent));
  const status = [badge(task.status), task.needs_person && task.status !== "needs_decision" && h("p.need", badge("needs_a_person"))];
  return [task.id, [taskLink(task.id), h("p.muted.clamp", task.prompt), parent], status, now, task.turns, ago(task.updated)];
}

function nothing(route) {
  if (route.query.find || route.query.group) return empty("No task matches", "Try another group, or fewer words.");
  return empty("No tasks yet", "Start one, and it appears here at once.", command("deadreckon run PROMPT --model MODEL"));
}

export const tasks = {
  title: () => "Tasks",
  load: (route) => get("tasks", route.query),
  render(page, route) {
    const group = ([name, label]) => [
      [label, h("span.muted", ` ${page.counts[name].toLocaleString()}`)],
      link(route, { group: name === "all" ? null : name, end: null }),
      name === (route.query.group ?? "all"),
    ];
    const find = (event) => location.replace(link(route, { find: event.target.value, end: null }));
    const label = "Find by id or prompt";
    return [
      h("h1", "Tasks"),
      h("div.tools",
        choices("Groups", Object.entries(GROUPS).map(group)),
        h("input", { type: "search", placeholder: label, "aria-label": label, value: route.query.find, oninput: find })),
      h("div.card.tasks",
        page.total ? table(["Task", "Status", "Now", "Turns", "Updated"], page.rows.toReversed().map(row)) : nothing(route)),
      pager(route, page),
    ];
  },
};
