// A section that reads its content when it is opened. For what never changes: an event, a step's files.

import { get, redraw } from "./api.js";
import { h } from "./dom.js";
import { problem } from "./parts.js";

const opened = new Map();
addEventListener("hashchange", () => opened.clear());

export function lazy(path, values, summary, render) {
  const key = JSON.stringify([location.hash, path, values]);
  const read = async (more) => {
    opened.set(key, await get(path, { ...values, ...more }).then((data) => ({ data }), (error) => ({ error })));
    redraw();
  };
  const { data, error } = opened.get(key) ?? {};
  return h("details", { key, ontoggle: (event) => (event.target.open ? read() : opened.delete(key)) },
    h("summary", summary),
    h("div.opened", error ? problem(error) : data ? render(data, read) : h("p.muted", "Loading…")));
}
