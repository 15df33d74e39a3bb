// What the model was told, and what it said.

import { h } from "./dom.js";
import { badge, count, pager } from "./parts.js";

const SPEAKERS = { user: "User", model: "Model", deadreckon: "Note from deadreckon" };

const request = (each) => h("li", { key: each.op }, h("b.mono", `${each.op} ${each.tool} `), badge(each.state), ` ${each.result}`);

function traffic({ reached, requests: { rows, total } }) {
  return reached.length + total > 0 && h("ul.traffic", { "aria-label": "Requests and connections" },
    reached.map((line) => h("li.muted", line)),
    total > rows.length && h("li.muted", `${count(total - rows.length, "earlier request")}: see the ledger`),
    rows.map(request));
}

const call = (each) => h("div.call", { key: each.op },
  h("header", h("b.mono", `${each.op} ${each.tool}`), badge(each.state)),
  each.args.length > 0 && h("pre", { tabindex: 0, "aria-label": "Arguments" },
    each.args.map(([name, value]) => [name && h("span.muted", `${name}: `), `${value}\n`])),
  traffic(each),
  each.result && h("pre.result", { tabindex: 0, "aria-label": "Result" }, each.result));

export function transcript(page, route) {
  const entry = (each, index) => h("li", { key: page.start + index, class: each.role },
    h("h2", SPEAKERS[each.role], each.turn && h("span.muted", ` · turn ${each.turn}`)),
    each.text && h("p.prose", each.text),
    each.calls.map(call),
    each.recap && h("details.recap", h("summary", "The model now gets a summary in place of the turns up to here"), h("p.prose", each.recap)));
  return [h("ol.card.transcript", page.rows.map(entry)), pager(route, page)];
}
