// What a person can do to a task. Each button opens a dialog that says what will follow.

import { post, redraw, reload, warn } from "./api.js";
import { h } from "./dom.js";
import { problem, taskLink } from "./parts.js";

const NOTE = { name: "note", label: "Note (optional)", long: true };
const position = (name, more) => ({ name, label: "Event", type: "number", min: 1, ...more });

const CONTROLS = {
  resume: {
    label: "Resume", path: "resume", fields: [],
    text: "A pool's worker takes it. With no pool it runs in the background on the console's machine, with the console's environment.",
  },
  send: {
    label: "Send a message", path: "send", text: "It steers a running task, or continues a finished one.",
    fields: [{ name: "text", label: "Message", long: true, required: true }, { name: "topic", label: "Topic (optional)" }],
  },
  rewind: {
    label: "Rewind", path: "rewind", fields: [position("to", { required: true }), NOTE],
    text: "Memory and files go back to this event, and the files that this replaces are saved. What it did outside stands.",
  },
  fork: {
    label: "Fork", path: "fork", fields: [{ name: "id", label: "Id of the fork", required: true }, position("at", { placeholder: "the last" }), NOTE],
    text: "A new task gets the memory and files of this event, and the ledger as it is now.",
  },
  stop: {
    label: "Stop", path: "stop", danger: true, given: { scope: "exchange" }, fields: [NOTE],
    text: "It ends the current exchange, in the tasks below it too. Jobs keep running, and a message continues it.",
  },
  stop_all: {
    label: "Stop everything", path: "stop", danger: true, given: { scope: "all" }, fields: [NOTE],
    text: "It ends the exchange and every job, in the tasks below it too, and withdraws the task's access.",
  },
  stop_job: { label: "Stop job", path: "stop", danger: true, given: { scope: "job" }, fields: [NOTE], text: "It ends this job, and nothing else." },
  undo: { label: "Undo", path: "undo", danger: true, fields: [NOTE], text: "The tool's undo runs, as a new operation." },
  undo_by_hand: {
    label: "Mark as undone", path: "undo_by_hand", fields: [{ ...NOTE, label: "What you did", required: true }],
    text: "Its tool has no undo, so nothing runs. Reverse it at the service, and then say so here.",
  },
  remove_schedule: {
    label: "Remove", of: "schedules", path: "remove", danger: true, fields: [],
    text: "It starts no more runs. Its runs so far stay, and one that is under way goes on.",
  },
};

let opened = null;
addEventListener("hashchange", () => { opened = null; });

// `values` fill the control's fields. Those that have no field, such as an operation, are sent as they are.
export function control(name, subject, values = {}) {
  const open = () => {
    opened = { of: "tasks", ...CONTROLS[name], subject, values };
    redraw();
    document.querySelector("dialog").showModal();
  };
  return h("button", { key: name, class: CONTROLS[name].danger && "danger", onclick: open }, CONTROLS[name].label);
}

async function carryOut(event, action) {
  event.preventDefault();
  if (action.sending) return;
  const form = new FormData(event.target);
  const typed = action.fields.map(({ name, type }) => [name, (type === "number" ? Number(form.get(name)) : form.get(name)) || undefined]);
  const fields = { ...action.given, ...action.values, ...Object.fromEntries(typed) };
  Object.assign(action, { sending: true, error: null });
  redraw();
  try {
    action.outcome = { ...(await post(`${action.of}/${action.subject}/${action.path}`, JSON.stringify(fields))), fork: fields.id };
    reload();
  } catch (error) {
    Object.assign(action, { sending: false, error });
    if (opened !== action) warn(`${action.label} failed. ${error.message}`);
  }
  redraw();
  document.querySelector("dialog .outcome button")?.focus();
}

const close = (text) => h("button", { type: "button", onclick: (event) => event.target.closest("dialog").close() }, text);

function form(action) {
  const field = ({ label, long, ...props }) => h("label.field", label,
    long ? h("textarea", { rows: 3, ...props }) : h("input", { autocomplete: "off", value: action.values[props.name], ...props }));
  return h("form.stack", { onsubmit: (event) => carryOut(event, action) },
    h("p.muted", action.text),
    action.fields.map(field),
    action.error && problem(action.error),
    h("div.actions", h("button.primary", { class: action.danger && "danger", "aria-disabled": action.sending && "true" }, action.label), close("Cancel")));
}

const outcome = ({ changed, remarks, resume, fork }) => h("div.stack.outcome",
  h("p", { role: "status" }, changed ? "Done." : "That changes nothing.", fork && [" The fork is ", taskLink(fork), "."]),
  remarks.length > 0 && h("ul.evidence", remarks.map((text) => h("li", text))),
  resume && h("p", "No worker has the task, so it waits to be resumed."),
  h("div.actions", close("Close")));

export function dialog() {
  const action = opened;
  const onclose = () => {
    if (opened === action) opened = null;
    redraw();
  };
  return action && h("dialog.card", { onclose, "aria-labelledby": "action" },
    h("h2", { id: "action" }, `${action.label}: `, h("span.mono", [action.subject, action.values.op, action.values.job].filter(Boolean).join(" "))),
    action.outcome ? outcome(action.outcome) : form(action));
}
