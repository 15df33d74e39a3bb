// Pi's hooks for `deadreckon wrap`. Pi blocks a tool call whose hook throws.
import { execFile } from "node:child_process";
import { readFileSync } from "node:fs";

const { DR_HOOK: hook, DR_PROMPT: promptFile } = process.env;

function report(event, { sessionManager }, details) {
  const session = { session_id: sessionManager.getSessionId(), transcript_path: sessionManager.getSessionFile() };
  return new Promise((resolve, reject) => {
    const { stdin } = execFile("/bin/sh", [hook], (error) => (error ? reject(error) : resolve()));
    stdin.on("error", reject).end(JSON.stringify({ hook_event_name: event, ...session, ...details }));
  });
}

function isUsersPrompt({ message }) {
  return message?.role === "user" && !(message.content[0]?.text ?? message.content).toString().startsWith("[deadreckon]");
}

export default function (pi) {
  let alreadyGiven = 0;
  let inputs = 0;
  pi.on("session_start", async (_, context) => {
    alreadyGiven = context.sessionManager.getEntries().filter(isUsersPrompt).length;
    await report("SessionStart", context);
  });
  pi.on("input", ({ source, text }) => {
    if (!promptFile || source === "extension") return { action: "continue" };
    if (++inputs > alreadyGiven && text !== "[deadreckon]") return { action: "continue" };
    if (inputs > 1) return { action: "handled" };
    return { action: "transform", text: readFileSync(promptFile, "utf8"), images: [] };
  });
  pi.on("tool_call", ({ toolName, input }, context) =>
    report("PreToolUse", context, { tool_name: toolName, tool_input: input }),
  );
}
