// One task: how it stands, what it needs, and a tab for each side of its record.

import { get } from "./api.js";
import { control } from "./controls.js";
import { h } from "./dom.js";
import { files } from "./files.js";
import { card } from "./inbox.js";
import { activities, ago, badge, command, count, empty, moment, pager, problem, sentence, table, taskLink } from "./parts.js";
import { report } from "./report.js";
import { timeline } from "./timeline.js";
import { transcript } from "./transcript.js";

const decision = ({ time, text }) => h("li", h("p.muted.small", moment(time)), h("p.prose", text));

function operation(op, task) {
  const notes = [op.name, op.parent ? `sent by ${op.parent}` : op.outside && "acts outside", ...op.reached,
    op.attempts > 1 && `${op.attempts} attempts`, op.undone_by && `undone by ${op.undone_by}`];
  return [
    op.op,
    h("div", { class: op.parent && "request" }, h("b.mono", `${op.op} ${op.tool}`), h("p.muted.small", notes.filter(Boolean).join(", "))),
    [badge(op.state), op.duplicates > 0 && badge("duplicate"), op.undo && h("p.need", control(op.undo, task, { op: op.op }))],
    h("span.mono", op.args.split(/(?<=,)(?=")/).map((part) => [part, h("wbr")])),
    (op.child || op.result || op.decisions.length > 0) && [
      op.child ? taskLink(op.child) : h("span.mono", op.result),
      op.decisions.length > 0 && h("ul.decisions", { "aria-label": "Decisions" }, op.decisions.map(decision)),
    ],
  ];
}

// The latest call comes first, and a command's requests stay under it.
function latestFirst(rows) {
  const groups = [];
  for (const op of rows) op.parent && groups.length ? groups.at(-1).push(op) : groups.push([op]);
  return groups.reverse().flat();
}

const ledger = (page, route) => [
  h("div.card.ledger", page.total
    ? table(["Operation", "State", "Arguments", "Result"], latestFirst(page.rows).map((op) => operation(op, route.path[1])))
    : empty("No operations", "It has called no tool.")),
  pager(route, page),
];

const TABS = { timeline, transcript, ledger, files, report };
const tabOf = (route) => (Object.hasOwn(TABS, route.path[2]) ? route.path[2] : "timeline");

const dollars = (amount) => `$${amount.toFixed(amount < 1 ? 4 : 2)}`;

function facts(head) {
  const tokens = `${head.tokens.input.toLocaleString()} in, ${head.tokens.output.toLocaleString()} out`;
  const all = {
    Parent: head.parent && taskLink(head.parent), Program: head.program, Model: !head.program && head.model, Pool: head.pool, Started: head.owner && [ago(head.row.created), ` by ${head.owner}`],
    Updated: ago(head.row.updated), Turns: String(head.row.turns), Tokens: tokens,
    Cost: head.cost != null && dollars(head.cost), "Access withdrawn": head.withdrawn,
    "Whole tree": head.tree && [count(head.tree.descendants + 1, "task"), count(head.tree.turns, "turn"),
      head.tree.cost != null && dollars(head.tree.cost)].filter(Boolean).join(", "),
  };
  return h("dl.facts", Object.entries(all).map(([name, value]) => value && h("div", h("dt", name), h("dd", [value]))));
}

const lines = (rows, show) => h("ul.relatives", rows.map((each) => h("li", show(each))));
const child = (each) => [taskLink(each.id), " ", badge(each.status),
  h("p.muted.small.clamp", [each.name, each.reason].filter(Boolean).join(": ")),
  h("p.muted.small", [each.descendants > 0 && `${count(each.descendants, "task")} below it`, each.cost > 0 && dollars(each.cost)].filter(Boolean).join(", "))];
const wait = (each) => [sentence(each.text), each.until && h("p.muted.small", `until ${new Date(each.until).toLocaleString()}`)];
const mail = (each) => [`${count(each.count, "message")} ${each.topic ? `on the topic ${each.topic}` : "with no topic"}`, h("p.muted.small.mono", each.next)];

function panels(head) {
  const { rows, total } = head.children;
  const panel = (title, ...content) => h("section.card.panel", h("h2", title), content);
  const stopJob = ({ id, what }) => what === "job" && head.controls.includes("stop_job") && control("stop_job", head.row.id, { job: id });
  return [
    head.inbox.map((item) => card(item, item.task !== head.row.id)),
    head.row.running.length > 0 && panel("Still running", activities(head.row.running, stopJob)),
    head.resume && panel("It will not go on by itself", command(head.resume)),
    head.last_check_due && panel("A last check is still owed",
      h("p.muted", `It looks for a duplicate, and is due at ${new Date(head.last_check_due * 1000).toLocaleString()}.`)),
    head.waits.length > 0 && panel("Waits", lines(head.waits, wait)),
    head.unread.length > 0 && panel("Not yet received", lines(head.unread, mail)),
    head.answer && panel(head.program ? "The program's result" : "The model's answer", h("p.prose", head.answer)),
    total > 0 && panel("Children", lines(rows, child), total > rows.length && h("p.muted", `And ${(total - rows.length).toLocaleString()} more.`)),
  ];
}

export const task = {
  title: (route) => route.path[1],
  pause: (route) => (tabOf(route) === "report" ? 3000 : null),
  items: (data) => data.head.inbox,
  async load(route) {
    const path = `tasks/${route.path[1]}`;
    const tab = get(`${path}/${tabOf(route)}`, route.query).then((page) => ({ page }), (error) => ({ error }));
    return { head: await get(path), ...(await tab) };
  },
  render({ head, page, error }, route) {
    const { id, status, prompt, reason } = head.row;
    const current = tabOf(route);
    const tab = (name) => h("a", { href: `#/tasks/${id}/${name}`, "aria-current": name === current && "page" }, sentence(name));
    const side = panels(head);
    const buttons = head.controls.filter((name) => name !== "stop_job").map((name) => control(name, id));
    return [
      h("header.head",
        h("div.title", h("h1", id), h("span", { role: "status" }, badge(status))),
        h("p.prompt", prompt),
        reason && !head.inbox.length && h("p.muted", sentence(reason)),
        facts(head),
        buttons.length > 0 && h("div.actions.controls", { role: "group", "aria-label": "Controls" }, buttons)),
      h("div.columns",
        side.flat().some(Boolean) && h("aside.stack", side),
        h("section.record",
          h("nav.tabs", { "aria-label": "Record" }, Object.keys(TABS).map(tab)),
          h("div", { key: current }, error ? problem(error) : TABS[current](page, route, head)))),
    ];
  },
};
