// The four questions of `deadreckon report`.

import { h } from "./dom.js";
import { badge, command, count, moment, sentence, taskLink, words } from "./parts.js";

function finding(title, each, ...content) {
  const events = each.events.length > 8 ? [...each.events.slice(0, 4), "…", ...each.events.slice(-4)] : each.events;
  return h("li",
    h("header", each.named && taskLink(each.task), title, events.length > 0 && h("span.muted.small.end", `${events.length > 1 ? "events" : "event"} ${events.join(", ")}`)),
    h("p", each.text),
    content,
    (each.commands ?? []).map(command));
}

const reset = (each) => finding([badge(each.kind), moment(Date.parse(each.time) / 1000)], each,
  h("ul.mono", each.paths.map(({ path, outcome }) => h("li", h("span.muted", `${outcome} `), path))),
  each.more_paths > 0 && h("p.muted", `And ${count(each.more_paths, "more path")}.`),
  each.not_returned.length > 0 && h("p", h("b", "Not returned: "), each.not_returned.join("; ")),
  each.saved && command(each.saved));

const change = (each) => finding(
  [badge(each.standing), each.partly && badge("partly"), each.op && h("b.mono", `${each.op} ${each.tool}`), each.resource && h("span.muted", each.resource)], each,
  each.args && h("p.mono.muted", each.args, each.receipt && ` → ${each.receipt}`),
  each.command && h("p.mono.muted", `${each.parent}: ${each.command}`),
  each.advice && h("p", each.route && h("b", `${sentence(words(each.route))}: `), each.advice));

const access = (each) => finding([badge(each.state), h("b", each.subject)], each);

const need = (each) => finding(badge(each.kind), each, each.evidence.length > 0 && h("ul.evidence", each.evidence.map((text) => h("li", text))));

// In a tree, each finding names its task.
function section(title, { rows, total }, named, show, none) {
  return h("section.card.findings",
    h("h2", title),
    total ? h("ul", rows.map((each) => show({ ...each, named }))) : h("p.muted", none),
    total > rows.length && h("p.muted", `These are the latest ${rows.length} of ${total.toLocaleString()}. The command below gives all.`));
}

export const report = (data, route) => h("div.stack",
  section("Which files returned?", data.files, data.descendants > 0, reset, "No files were brought back."),
  section("Which remote changes remain?", data.changes, data.descendants > 0, change, "No outside action is on record."),
  section("Which access was withdrawn?", data.access, data.descendants > 0, access, "No access is on record."),
  section("What still needs a person?", data.needs, data.descendants > 0, need, "Nothing."),
  data.caveats.length > 0 && h("section.card.panel", h("h2", "What the evidence does not cover"), data.caveats.map((text) => h("p", text))),
  h("p.muted", `As of event ${data.as_of}.`),
  command(`deadreckon report ${route.path[1]}`));
