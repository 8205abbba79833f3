// A reply: its reasoning, its text, how it ended, and the ways on.
import { chatOf, draftKey, newId, running, save } from "./chats.js";
import { copyButton } from "./clipboard.js";
import { $, button, element, setText, whenChanged } from "./dom.js";
import * as local from "./local.js";
import { markdownView } from "./markdown.js";
import { isRefused, retry } from "./replies.js";

const MARKS = { stopped: "Stopped", unfinished: "Unfinished", cut: "Cut off at the token limit", failed: "Failed" };
const SILENCE_SECONDS = 30; // the server pings every 10
const secondsSince = (time) => (Date.now() - time) / 1000;

function progressOf(run) {
  const [silent, waited] = [run.heardAt, run.startedAt].map((time) => Math.floor(secondsSince(time)));
  if (silent >= SILENCE_SECONDS) {
    return `No sign from the server for ${silent} s. It may be loading the model, or be stuck: wait, or stop and retry.`;
  }
  return run.chunks ? "" : `Waiting for the model…${waited >= 3 ? ` ${waited} s` : ""}`;
}

/** Until the server's own figure comes, a chunk counts as a token. */
function speedOf({ chunks, firstAt }) {
  const seconds = secondsSince(firstAt);
  return chunks > 1 && seconds > 0.25 ? `${((chunks - 1) / seconds).toFixed(1)} tokens/s` : "";
}

function again(chat) {
  retry(chat);
  $("scroller").focus(); // the button goes, and the box would bring up a phone's keyboard
}

function fullChat(chat, reply, index) {
  const hasEarlier = chat.messages.slice(0, index).some((one) => one.role === "assistant" && !isRefused(one));
  if (!hasEarlier || chat.trims) {
    const cause = reply.state === "cut" ? "The reply has filled the model's context. Ask for less" : "This message alone is too long for the model's context. Edit it";
    return [`${cause}, or start the server with a larger context (-c).`];
  }
  const trim = () => again(Object.assign(chat, { trims: true }));
  function moveOn() {
    const [next, question] = [chatOf(newId()), chat.messages[index - 1]];
    local.write(draftKey(next), question.text);
    if (question.images.length) save(Object.assign(next, { attached: question.images }));
    location.hash = next.id;
    $("input").focus();
  }
  return [
    "The conversation is full: the model's context holds no more.",
    button("Go on without the oldest messages", trim, "trim"),
    button("Ask this in a new chat", moveOn, "move"),
  ];
}

export function answerView(chat, reply) {
  const part = (className, tag = "div") => element(tag, { className });
  const [reasoning, content, problem, offers] = ["reasoning plain", "content", "problem", "actions offers"].map((name) => part(name));
  const [status, speed] = [part("status", "span"), part("speed", "span")];
  const thoughts = element("details", {}, element("summary", {}, "Reasoning"), reasoning);
  const [copy, redo] = [copyButton("the reply", () => reply.text), button("Retry", () => again(chat), "quiet retry")];
  const actions = element("div", { className: "actions" }, status, copy, redo, speed);
  const root = element("article", { className: "assistant", ariaLabel: "Model" }, thoughts, content, problem, offers, actions);
  content.dir = reasoning.dir = "auto";
  problem.role = "alert";

  const showMarkdown = markdownView(content);
  const showText = whenChanged((isLive) => showMarkdown(reply, isLive));
  const showReasoning = whenChanged((text) => setText(reasoning, text));
  const unfold = whenChanged((isOpen) => (thoughts.open = isOpen));
  const showProblem = whenChanged((failure, isLast, index) => {
    const isFull = failure?.code === "context_length_exceeded";
    const [message, ...ways] = isFull && isLast ? fullChat(chat, reply, index) : [isFull ? "The context was full." : failure?.message];
    setText(problem, message ?? "");
    offers.replaceChildren(...ways);
  });

  function update(index) {
    const isLast = index === chat.messages.length - 1;
    const run = isLast && running.get(chat);
    root.ariaBusy = Boolean(run);
    thoughts.hidden = !reply.reasoning;
    showReasoning(reply.reasoning);
    unfold(!reply.text);
    showText(Boolean(run), reply.text, reply.markdown);
    showProblem(reply.problem, isLast, index);
    setText(status, run ? progressOf(run) : (MARKS[reply.state] ?? (reply.text ? "" : "The model gave no answer")));
    setText(speed, run ? speedOf(run) : [reply.model, reply.speed].filter(Boolean).join(" · "));
    copy.hidden = Boolean(run) || !reply.text;
    redo.hidden = Boolean(run) || !isLast;
  }

  return { root, update };
}
