// The schedules, and what keeps one from starting its runs.

import { get } from "./api.js";
import { control } from "./controls.js";
import { h } from "./dom.js";
import { badge, command, empty, moment, sentence, table, taskLink } from "./parts.js";

const row = (each, removable) => [
  each.name,
  [h("b", each.name), h("p.muted.clamp", each.prompt), h("p.muted.small", `added by ${each.owner}`)],
  [h("span.mono", each.cron), h("p.muted.small", `${each.zone}, in the pool ${each.pool}`)],
  [each.live && each.next ? moment(Date.parse(each.next) / 1000) : badge("not_live"),
    each.problem && h("div.commands.need", h("p", sentence(each.problem)), each.commands.map(command))],
  each.last_run && [taskLink(each.last_run), each.last_status && h("p", badge(each.last_status))],
  [`${each.runs} started, ${each.missed} missed, ${each.skipped} skipped`,
    removable && h("p.need", control("remove_schedule", each.name))],
];

export const schedules = {
  title: () => "Schedules",
  pause: () => 3000,
  load: () => get("schedules"),
  render: ({ rows, removable, remarks }) => [
    h("h1", "Schedules"),
    remarks.map((text) => h("p.problem", { role: "alert" }, text)),
    h("div.card", rows.length > 0
      ? table(["Schedule", "When", "Next", "Last run", "Runs"], rows.map((each) => row(each, removable.includes(each.name))))
      : empty("No schedules", "Add one, and it appears here.", command("deadreckon schedule add NAME CRON -- run PROMPT --model MODEL"))),
  ],
};
