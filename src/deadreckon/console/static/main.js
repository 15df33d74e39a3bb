// The frame: routes, the bar, and keeping the open view current.
// A view is { title(route), load(route), render(data, route) }, and may ask for a longer pause(route) between loads.
// One that shows cards of the inbox gives their items(data).

import { get, takeToken } from "./api.js";
import { dialog } from "./controls.js";
import { h, patch } from "./dom.js";
import { inbox, warnOfOvertaken } from "./inbox.js";
import { command, count, empty, sentence } from "./parts.js";
import { recoveries } from "./recoveries.js";
import { schedules } from "./schedules.js";
import { task } from "./task.js";
import { tasks } from "./tasks.js";

const PAUSE_MS = 250;
const RETRY_MS = 2000;
const NOTICE_MS = 12000;

const state = { status: null, shown: null, error: null, notice: null, warnings: new Set(), moving: false };
let asked = 0;

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const focusMain = () => document.querySelector("main").focus({ preventScroll: true });

function currentRoute() {
  const [path, search] = location.hash.replace(/^#\/?/, "").split("?");
  const parts = path.split("/").filter(Boolean);
  const view = new Map([["inbox", inbox], ["schedules", schedules], ["recoveries", recoveries]]).get(parts[0]) ?? (parts[1] ? task : tasks);
  return { view, path: view === tasks ? ["tasks"] : parts, query: Object.fromEntries(new URLSearchParams(search)) };
}

const pageOf = (route) => route.path.slice(0, 2).join("/");

function bar(route) {
  const { status, error } = state;
  const entry = (name, extra) =>
    h("a", { href: `#/${name}`, "aria-current": route.path[0] === name && "page" }, sentence(name), extra);
  const live = status && !["offline", "unavailable", "unauthenticated", "no_link"].includes(error?.code);
  return h("header.bar",
    h("button.skip", { onclick: focusMain }, "Skip to content"),
    h("span.brand", h("img", { src: "icon.svg", alt: "", width: 22, height: 22 }), h("span", "deadreckon")),
    h("nav", { "aria-label": "Main" },
      entry("tasks"), entry("inbox", status?.inbox > 0 && h("span.count", status.inbox)),
      entry("schedules"), status?.may_query !== false && entry("recoveries")),
    status?.actor && h("span.actor", status.roles?.every((role) => role === "audit") ? "Reading as " : "Deciding as ",
      h("b", status.actor), status.roles && ` (${status.roles.join(", ")})`),
    h("span.connection", { class: live ? "good" : "bad", role: "status" }, live ? "Live" : "Offline"));
}

function content() {
  const { shown, error } = state;
  if (error?.code === "no_link") {
    return empty("This page needs its token", "Open the link that the console printed. Each start makes a new one.",
      command("deadreckon console"));
  }
  if (shown) return h("div", { key: pageOf(shown.route) }, shown.route.view.render(shown.data, shown.route));
  if (!error) return h("p.muted", "Loading…");
  return empty("This cannot be shown", sentence(error.message), h("a", { href: "#/tasks" }, "All tasks"));
}

function warning(text) {
  const dismiss = () => {
    state.warnings.delete(text);
    draw();
  };
  return h("div.warning.bad", { key: text }, h("p", { role: "alert" }, text), h("button", { onclick: dismiss }, "Dismiss"));
}

function draw() {
  const { status, shown, error, notice } = state;
  const route = currentRoute();
  const stale = shown && error && error.code !== "no_link";
  document.title = `${status?.inbox ? `(${status.inbox}) ` : ""}${route.view.title(route)} · deadreckon`;
  const hadFocus = document.activeElement !== document.body;
  patch(document.getElementById("app"), [
    bar(route),
    stale && h("p.banner.bad", { role: "alert" }, `${sentence(error.message)} This page may be out of date; trying again.`),
    h("div.warnings", [...state.warnings].map(warning)),
    h("main", { tabindex: -1, "aria-busy": state.moving && "true" }, content()),
    dialog(),
    h("div.notices", { role: "status" },
      status?.unread > 20 && h("p", `Reading ${count(status.unread, "more task")}…`), notice && h("p", notice)),
  ]);
  if (hadFocus && document.activeElement === document.body) focusMain();
}

async function refresh() {
  const route = currentRoute();
  const mine = ++asked;
  const [status, data] = await Promise.allSettled([get("status"), route.view.load(route)]);
  if (mine !== asked) return;
  const moved = state.shown && pageOf(state.shown.route) !== pageOf(route);
  state.moving = false;
  state.status = status.value ?? state.status;
  state.error = status.reason ?? data.reason ?? null;
  const { items } = route.view;
  if (items && data.value && state.shown && !moved) warnOfOvertaken(items(state.shown.data), items(data.value));
  if (data.value) state.shown = { route, data: data.value };
  else if (moved) state.shown = null;
  draw();
  if (moved) {
    scrollTo(0, 0);
    focusMain();
  }
}

// Each turn waits until the stream moves, or a few seconds have passed. A hidden tab holds no connection.
async function follow() {
  for (let seen; ; ) {
    const hurried = state.error || state.status?.unread;
    seen = await get("changes", { seen: hurried ? null : seen }).then(({ position }) => position, () => null);
    await refresh();
    const route = currentRoute();
    await sleep(state.error ? RETRY_MS : (route.view.pause?.(route) ?? PAUSE_MS));
    if (document.hidden) await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}

addEventListener("hashchange", () => {
  takeToken();
  state.moving = true;
  draw();
  refresh();
});
addEventListener("redraw", draw);
addEventListener("warn", ({ detail: text }) => state.warnings.add(text));
addEventListener("reload", async ({ detail: notice }) => {
  state.notice = notice;
  await refresh();
  await sleep(NOTICE_MS);
  if (state.notice === notice) state.notice = null;
  draw();
});
takeToken();
draw();
follow();
