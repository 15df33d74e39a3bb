// What needs a person, and the forms that decide it.

import { get, post, redraw, reload, warn } from "./api.js";
import { control } from "./controls.js";
import { h } from "./dom.js";
import { badge, command, duration, empty, problem, sentence, taskLink, tone } from "./parts.js";

const VERDICTS = {
  happened: ["It happened", { verdict: "happened" }],
  failed: ["It did not happen", { verdict: "not-happened" }],
  retry: ["It did not happen: try once more", { verdict: "not-happened", retry: true }],
  partly: ["Only a part happened", { verdict: "partly" }],
  rest: ["Only a part happened: send the rest", { verdict: "partly", retry: true }],
  unknown: ["I cannot tell: go on with the doubt", { verdict: "unknown" }],
};
const TITLES = {
  workspace: "The workspace needs a choice",
  log: "The log is broken",
  held: "Restored from a backup",
  failure: "The task failed",
  unattended: "It will not go on by itself",
  unmade: "An approved call is not made",
  path: "The program left its path",
  change: "A looser policy or contract",
  circles: "The model goes in circles",
  schedule: "It is losing runs",
};

// By item: what was typed, which outlasts a change of page, and how the sending stands.
const drafts = new Map();
// A question about a later attempt is another question, and gets an empty form.
const keyOf = (item) => `${item.task}/${item.op}/${item.kind}/${item.attempt}`;

// A card that goes while someone is about to answer it would look as if their answer had counted.
export function warnOfOvertaken(before, after) {
  const present = new Set(after.map(keyOf));
  for (const item of before.filter((each) => !present.has(keyOf(each)))) {
    const draft = drafts.get(keyOf(item));
    if (draft && (draft.touched || draft.pointedAt) && !(draft.sending || draft.told)) {
      warn(`Too late: ${item.owner} ${item.op} was settled elsewhere meanwhile. Nothing was recorded from this page.`);
    }
    drafts.delete(keyOf(item));
  }
}

// The receipt goes as it was typed, since JavaScript would round a long number.
function withReceipt(fields, receipt) {
  if (!receipt?.trim() || fields.verdict !== "happened") return JSON.stringify(fields);
  try {
    JSON.parse(receipt);
  } catch {
    throw new Error('The receipt is not JSON. Write it like {"id": 41}, or leave it empty.');
  }
  return `${JSON.stringify(fields).slice(0, -1)},"receipt":${receipt}}`;
}

// Only a command can send a request again, and only a batch has a rest to send.
function offers(item, name) {
  if (name === "failed") return !item.partly;
  if (name === "retry") return !item.partly && !item.request;
  if (name === "partly") return item.partly || (item.items.length !== 1 && !item.request);
  return name !== "rest" || (item.items.length > 1 && !item.request);
}

function batch(item, draft) {
  const box = ({ number, happened, text }) => h("label", { key: number },
    h("input", { type: "checkbox", name: `item-${number}`, disabled: happened, checked: happened || draft[`item-${number}`] }),
    h("b", String(number)), h("span.mono", text));
  return h("fieldset.batch", h("legend", "Which items happened?"), h("div", item.items.map(box)));
}

function ticked({ items }, draft) {
  const numbers = items.filter((each) => each.happened || draft[`item-${each.number}`]).map((each) => each.number);
  if (items.length > 0 && [0, items.length].includes(numbers.length)) throw new Error("Tick some of the items, and not all.");
  return numbers;
}

async function decide(event, item, draft) {
  event.preventDefault();
  if (draft.sending) return;
  const name = event.submitter.value;
  const { note, verdict = "happened", receipt } = Object.fromEntries(new FormData(event.target));
  Object.assign(draft, { sending: true, error: null });
  redraw();
  try {
    const fields = { op: item.op, note, ...(name === "resolve" && { ...VERDICTS[verdict][1], attempt: item.attempt }) };
    if (fields.verdict === "partly") fields.items = ticked(item, draft);
    const reply = await post(`tasks/${item.owner}/${name}`, withReceipt(fields, receipt));
    drafts.set(keyOf(item), { told: true });
    const next = reply.resume ? ` No worker has the task. To go on: ${reply.resume}` : "";
    reload(`${item.owner} ${item.op}: ${name} ${reply.changed ? "is recorded" : "changes nothing"}.${next}`);
  } catch (error) {
    // The card may be gone by now, or go in a moment, and an error in it would go too.
    const outlastsCard = error.code === "refused" || drafts.get(keyOf(item)) !== draft;
    Object.assign(draft, { sending: false, told: outlastsCard, error: outlastsCard ? null : error });
    if (outlastsCard) warn(`${sentence(name)} was not recorded. ${error.message}`);
    redraw();
  }
}

function form(item) {
  if (!drafts.has(keyOf(item))) drafts.set(keyOf(item), {});
  const draft = drafts.get(keyOf(item));
  const approval = item.kind === "approval";
  const oninput = ({ target }) => {
    draft[target.name] = target.type === "checkbox" ? target.checked : target.value;
    if (target.name === "verdict") redraw();
  };
  const note = (facts) => () => void Object.assign(draft, facts);
  const attention = {
    onkeydown: note({ touched: true }), onpointerdown: note({ touched: true }),
    onpointerenter: note({ pointedAt: true }), onpointerleave: note({ pointedAt: false }),
  };
  // The second half of a double click could land on the next item, which has moved up by then.
  const onclick = (event) => event.detail < 2;
  const button = (value, style) =>
    h("button", { value, onclick, class: style, "aria-disabled": draft.sending && "true" }, sentence(value));
  const verdict = ([value, [label]]) =>
    h("label", h("input", { type: "radio", name: "verdict", value, required: true, checked: draft.verdict === value }), label);
  const verdicts = Object.entries(VERDICTS).filter(([name]) => offers(item, name));
  return h("form", { oninput, ...attention, onsubmit: (event) => decide(event, item, draft) },
    item.kind === "unknown" && h("fieldset", h("legend", "What does the service show?"), verdicts.map(verdict)),
    VERDICTS[draft.verdict]?.[1].verdict === "partly" && item.items.length > 0 && batch(item, draft),
    h("label.field", approval ? "Note (optional)" : "What you checked",
      h("textarea", { name: "note", rows: 2, maxlength: 4000, required: !approval }, draft.note)),
    draft.verdict === "happened" && h("label.field", "Receipt as JSON (optional; an undo may need it)",
      h("input.mono", { name: "receipt", value: draft.receipt, autocomplete: "off" })),
    draft.error && problem(draft.error),
    h("div.actions", approval ? [button("approve", "primary"), button("deny", "danger")] : button("resolve", "primary")));
}

const subject = (item) => (item.kind === "schedule" ? h("a.id", { href: "#/schedules" }, item.task) : taskLink(item.task));

// A task's own page has Resume among its controls.
const remedies = (item, named) => h("div.commands",
  named && item.resumable && h("div.actions", control("resume", item.task)), item.commands.map(command));

const answer = (item) => (item.refusal ? h("p.refusal", h("b", "Someone else has to decide. "), sentence(item.refusal)) : form(item));

export function card(item, named) {
  const verb = { unknown: "may have happened", approval: "waits for approval", duplicate: "took effect more than once" }[item.kind];
  const title = TITLES[item.kind] ?? sentence(item.kind);
  return h("article.card.item", { key: keyOf(item), class: tone(item.kind) },
    h("header", badge(item.kind), named && subject(item), h("span.muted.end", `${duration(item.age_seconds)} ago`)),
    h("div.about",
      h("h2", verb ? [h("span.mono", `${item.op} ${item.tool}`), ` ${verb}`] : title),
      h("p", verb ? [h("span.muted", "Why you are asked: "), item.text] : sentence(item.text.replace(`${title.toLowerCase()}: `, ""))),
      item.op && !item.request && h("pre", { tabindex: 0, "aria-label": "Arguments" }, item.args),
      item.evidence.length > 0 && h("ul.evidence", { "aria-label": "Evidence" }, item.evidence.map((text) => h("li", text))),
      item.owner !== item.task && h("p.muted.small", "It is inherited from ", taskLink(item.owner), ", where the decision is recorded."),
      item.hint && h("p.muted.small", item.hint.split("`").map((part, index) => (index % 2 ? h("code", part) : part))),
      item.toml && h("pre", { tabindex: 0, "aria-label": "Lines for the settings file" }, item.toml)),
    verb ? answer(item) : remedies(item, named));
}

export const inbox = {
  title: () => "Inbox",
  load: () => get("inbox"),
  items: (data) => data.rows,
  render: ({ rows, total, unread }) => [
    h("h1", "Inbox"),
    h("div.stack.inbox", rows.map((item) => card(item, true))),
    total > rows.length && h("p.pager.muted", `These are ${rows.length} of ${total.toLocaleString()}, the oldest first.`),
    total === 0 && h("div.card",
      empty(unread ? "Still reading the tasks" : "Nothing needs a person", "Approvals, unknown outcomes, failures and stuck schedules appear here.")),
  ],
};
