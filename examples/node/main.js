// Has deadreckon's agent write an announcement, and posts it to a service once, however often this is run or killed.
// Usage: node main.js ID MODEL, with DEADRECKON_NATS_URL, DEADRECKON_TOKEN and SERVICE_URL set. See docs/reference/protocol.md.
import { Client, Rejected } from "./deadreckon.js";

const [id, model] = process.argv.slice(2);
const { DEADRECKON_NATS_URL, DEADRECKON_TOKEN, SERVICE_URL } = process.env;
if (!(id && model && DEADRECKON_NATS_URL && DEADRECKON_TOKEN && SERVICE_URL)) {
  console.error("usage: node main.js ID MODEL, with DEADRECKON_NATS_URL, DEADRECKON_TOKEN and SERVICE_URL set");
  process.exit(2);
}

const tools = {
  post: {
    // The service keeps a marker with each post, and shows a post within 5 s.
    contract: { lookup: true, settle_within: 5, timeout: 30 },
    async perform({ text }, { key, signal }) {
      const response = await fetch(SERVICE_URL, { method: "POST", body: JSON.stringify({ text, marker: key }), signal });
      if (response.status === 400) throw new Rejected(await response.text());
      if (!response.ok) throw new Error(`status ${response.status}`);
      return response.json();
    },
    async lookup(_, { key, signal }) {
      const response = await fetch(`${SERVICE_URL}?marker=${key}`, { signal });
      if (!response.ok) throw new Error(`status ${response.status}`);
      return response.json();
    },
  },
};

async function draft(client) {
  const task = `${id}-draft`;
  await client.ensure(task, "Announce version 2.0 in one line.", { model, pool: "default" });
  let text;
  for await (const { n, type, body } of client.follow(task)) {
    console.error(`${task} ${n} ${type}`);
    if (type === "model_replied") text = body.text.value;
    if (type === "task_failed") throw new Error(body.reason);
    if (type === "exchange_closed" && body.status !== "completed") throw new Error(`${task} is ${body.status}`);
    if (type === "exchange_closed") return text;
  }
}

const client = await Client.connect(DEADRECKON_NATS_URL, DEADRECKON_TOKEN);
try {
  await client.ensure(id, "Post the announcement.", { model: "program" });
  const answer = await client.run(id, tools, async (run) => {
    const text = await run.step("draft", () => draft(client));
    const post = await run.call("announce", "post", { text });
    return `post ${post.id}: ${text}`;
  });
  console.log(answer);
} catch (error) {
  console.error(`${error.code ?? "error"}: ${error.message}`);
  process.exitCode = 1;
} finally {
  await client.nats.close();
}
