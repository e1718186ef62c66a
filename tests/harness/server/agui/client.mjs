// Drives the official client as a front end would, and prints what it then holds. Its checks of the protocol throw.
import { HttpAgent } from "@ag-ui/client";

const [base, gate, example] = process.argv.slice(2);
const connect = (graph, threadId) => new HttpAgent({ url: `${base}api/agui/${graph}`, threadId });
const say = (agent, content) => agent.addMessage({ id: crypto.randomUUID(), role: "user", content });
const shown = (agent) =>
  agent.messages.map(({ role, content, toolCalls }) => [role, content || toolCalls.map((call) => call.function.name)]);
const seen = {};

async function run(agent, parameters = {}, subscriber = {}) {
  const events = [];
  await agent.runAgent(parameters, { onEvent: ({ event }) => void events.push(event), ...subscriber });
  return events;
}
const answer = (agent, events, payload) =>
  run(agent, { resume: events.at(-1).outcome.interrupts.map(({ id }) => ({ interruptId: id, status: "resolved", payload })) });

// The connection drops in the middle of the first reply, and the same request is sent again.
let agent = connect("support", "chat");
say(agent, "Refund A1");
const onTextMessageContentEvent = ({ event }) => {
  seen.beforeTheDrop = event.delta;
  agent.abortRun();
};
const { messages } = agent;
const request = structuredClone(messages);
await run(agent, {}, { onTextMessageContentEvent }).catch(() => {});
agent = connect("support", "chat");
agent.setMessages(request);
const open = () => import("node:fs").then((fs) => fs.writeFileSync(gate, ""));
const asked = await run(agent, {}, { onTextMessageContentEvent: open });
seen.text = asked.filter(({ type }) => type === "TEXT_MESSAGE_CONTENT").map(({ delta }) => delta).join("");
seen.interrupt = asked.at(-1).outcome.interrupts[0];
seen.callId = agent.messages[1].toolCalls[0].id;

// A page that is loaded anew has no messages, and gets them with the open approval.
agent = connect("support", "chat");
const reloaded = await run(agent);
seen.afterReload = shown(agent);
seen.result = (await answer(agent, reloaded, { approved: true, editedArgs: { cents: 400 } })).at(-1).result;
say(agent, "Thanks");
await run(agent);
seen.conversation = shown(agent);

agent = connect("survey", "form");
say(agent, "tea");
await answer(agent, await run(agent), 4);
seen.workflow = shown(agent);

// The example in the manual, with this server's address.
await new (async () => {}).constructor("HttpAgent", example.replace("http://localhost:8000/", base))(HttpAgent);

console.log(JSON.stringify(seen));
