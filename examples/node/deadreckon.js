// A client for docs/reference/protocol.md, on NATS's official client alone.
import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { connect, createInbox } from "@nats-io/transport-node";

const RETRIED = ["unavailable", "overloaded", "store", "busy"];
const PATIENCE_MS = 60_000;

export class DeadreckonError extends Error {
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

/** Throw this from a tool when the service certainly did nothing. Any other error leaves the outcome unknown. */
export class Rejected extends Error {}

export class Client {
  static async connect(servers, token) {
    const login = token.split("_")[1];
    const nats = await connect({ servers, token, inboxPrefix: `_INBOX.${login}`, maxReconnectAttempts: -1 });
    // A token that sees only its own tasks hears of them under a prefix of its own.
    const info = await nats.request("deadreckon.log.STREAM.INFO.DEADRECKON", "", { timeout: 10_000 });
    return Object.assign(new Client(), { nats, token, login, feeds: info.json().feeds ?? "deadreckon" });
  }

  /** Every retry has the same request id, so the command counts once. */
  async command(name, task, fields = {}) {
    const body = JSON.stringify({ task, request_id: randomUUID(), token: this.token, ...fields });
    for (const deadline = Date.now() + PATIENCE_MS; ; ) {
      const reply = await this.nats.request(`deadreckon.cmd.${name}`, body, { timeout: 10_000 }).then(
        (message) => message.json(),
        (error) => ({ error: { code: "unavailable", message: error.message } }),
      );
      if (reply.ok) return reply;
      const { code, message, retry_after = 0.25 } = reply.error;
      if (!RETRIED.includes(code) || Date.now() > deadline) throw new DeadreckonError(code, message);
      await sleep(retry_after * 1000);
    }
  }

  /** Submits a task, unless it is there already. */
  async ensure(task, prompt, setup) {
    await this.command("submit", task, { prompt, setup, request_id: "submit" });
  }

  /** One page of the task's stored events after a stream sequence. It may be cut short. */
  async #page(task, after) {
    const inbox = createInbox(`_INBOX.${this.login}`);
    const replies = this.nats.subscribe(inbox);
    const timer = setTimeout(() => replies.unsubscribe(), 5000);
    const request = { seq: after + 1, next_by_subj: `deadreckon.events.${task}`, batch: 256 };
    this.nats.publish("deadreckon.log.DIRECT.GET.DEADRECKON", JSON.stringify(request), { reply: inbox });
    const page = [];
    for await (const message of replies) {
      if (!message.headers?.has("Nats-Sequence")) break;
      page.push({ seq: Number(message.headers.get("Nats-Sequence")), event: message.json() });
    }
    clearTimeout(timer);
    return page;
  }

  /** Every event after position `after`, in order. The stream gives the events; the subscription only wakes us. */
  async *follow(task, after = 0) {
    let wake = () => {};
    const news = this.nats.subscribe(`${this.feeds}.committed.${task}`, { callback: () => wake() });
    try {
      for (let seq = 0; ; ) {
        const woken = new Promise((resolve) => (wake = resolve));
        const page = await this.#page(task, seq);
        for (const stored of page) {
          seq = stored.seq;
          if (stored.event.n > after) yield stored.event;
        }
        if (page.length === 0) await Promise.race([woken, sleep(2000, null, { ref: false })]);
      }
    } finally {
      news.unsubscribe();
    }
  }

  /** Runs `program(run)` under the task's lease. A tool is `{ contract, perform, lookup }`. */
  async run(task, tools, program) {
    const worker = randomUUID().replaceAll("-", "");
    const heartbeats = this.nats.subscribe(`deadreckon.heartbeat.outside.${this.login}.${worker}`, {
      callback: (_, ping) => ping?.respond(),
    });
    try {
      const { epoch } = await this.command("acquire", task, { worker });
      const send = (name, fields) => this.command(name, task, { epoch, ...fields });
      try {
        const run = new Run(send, tools);
        const answer = await program(run);
        await run.settle("finish", { answer });
        return answer;
      } finally {
        await send("leave");
      }
    } finally {
      heartbeats.unsubscribe();
    }
  }
}

class Run {
  constructor(send, tools) {
    Object.assign(this, { send, tools });
  }

  /** The recorded value, or else what `compute` returns. */
  async step(name, compute) {
    let { next } = await this.send("recall", { name });
    if (next.do === "run") ({ next } = await this.send("record", { name, value: (await compute()) ?? null }));
    return next.value;
  }

  /** The call's receipt, whichever run performed it. */
  call(name, tool, args) {
    return this.settle("claim", { name, tool, args, contract: this.tools[tool].contract });
  }

  async settle(command, fields) {
    for (;;) {
      const { next } = await this.send(command, { ...fields, offers: Object.keys(this.tools) });
      if (next.do === "done") return next.value;
      else if (next.do === "perform") await this.#perform(next);
      else if (next.do === "look_up") await this.#lookUp(next);
      else if (next.do === "wait") await sleep(next.retry_after * 1000);
      else throw new DeadreckonError(next.do, `${next.op}: ${next.reason}`);
    }
  }

  async #perform({ op, attempt, tool, args, key, timeout }) {
    const signal = AbortSignal.timeout(Math.ceil(timeout * 1000));
    let report;
    try {
      report = { outcome: "receipt", receipt: await this.tools[tool].perform(args, { key, signal }) };
    } catch (error) {
      const outcome = error instanceof Rejected ? "refusal" : signal.aborted ? "timeout" : "error";
      report = { outcome, reason: String(error).slice(0, 1000) };
    }
    await this.send("report", { op, attempt, ...report });
  }

  async #lookUp({ op, started, tool, args, key, timeout }) {
    const signal = AbortSignal.timeout(Math.ceil(timeout * 1000));
    let found;
    try {
      found = { receipts: await this.tools[tool].lookup(args, { key, signal }) };
    } catch (error) {
      found = { error: String(error).slice(0, 1000) };
    }
    await this.send("found", { op, started, ...found });
  }
}
