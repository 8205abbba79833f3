// Asks for replies. A chat's messages alternate: a question, and its reply, which may have no words.
import { completion } from "./api.js";
import { changed, current, running, save } from "./chats.js";
import { imagePart } from "./images.js";
import { parse } from "./markdown.js";
import { chosenModel, modelNamed, refreshModels } from "./models.js";
import { announce, tell } from "./notices.js";
import { askForKey, requestFields, systemMessage } from "./settings.js";

const PARSE_MS = 200;
const SAVE_MS = 2000;

const hasWords = (reply) => Boolean(reply.text || reply.reasoning);
/** Sending its question again would make the server refuse every later one too. */
export const isRefused = (reply) => !hasWords(reply) && [400, 413].includes(reply.problem?.status);

export function send(chat, text, images) {
  chat.messages.push({ role: "user", text, images });
  answer(chat);
}

export function retry(chat) {
  if (!running.has(chat)) answer(chat, chat.messages.pop());
}

export const stop = (chat) => running.get(chat)?.controller.abort();

/** Templates want the roles to alternate, so a question with no answer joins the next. */
async function requestMessages(messages) {
  const sent = systemMessage().trim() ? [{ role: "system", content: systemMessage() }] : [];
  let [texts, images] = [[], []];
  for (let index = 0; index < messages.length; index += 2) {
    const [question, reply] = messages.slice(index, index + 2);
    if (reply && isRefused(reply)) continue;
    texts.push(question.text);
    images.push(...question.images);
    if (reply && !reply.text) continue;
    const [text, parts] = [texts.join("\n\n"), await Promise.all(images.map(imagePart))];
    sent.push({ role: "user", content: parts.length ? [...parts, { type: "text", text }] : text });
    if (reply) sent.push({ role: "assistant", content: reply.text });
    [texts, images] = [[], []];
  }
  return sent;
}

/** A reply that is retried stays, unless the new one has words. */
async function answer(chat, earlier) {
  const messages = [...chat.messages];
  const reply = { role: "assistant", text: "", reasoning: "", state: "unfinished" };
  const run = { controller: new AbortController(), startedAt: Date.now(), heardAt: Date.now(), chunks: 0 };
  const keepsEarlier = () => earlier && hasWords(earlier) && !hasWords(reply);
  chat.messages.push(reply);
  chat.updated = Date.now();
  running.set(chat, run);
  tell("");
  announce("Waiting for the reply.");
  if (keepsEarlier()) changed();
  else save(chat);
  const clock = setInterval(() => changed("progress"), 1000);
  keepParsed(chat, reply, run);
  try {
    await receive(chat, messages, reply, run);
  } catch ({ message, status, code }) {
    if (run.controller.signal.aborted) reply.state = "stopped";
    else Object.assign(reply, { state: "failed", problem: { message, status, code } });
  }
  run.controller.abort();
  clearInterval(clock);
  running.delete(chat);
  if (keepsEarlier()) chat.messages[messages.length] = { ...earlier, problem: reply.problem };
  save(chat);
  if (chat === current && !reply.problem) announce(reply.state === "stopped" ? "Stopped." : reply.text);
  if (reply.problem?.status === 401) askForKey();
  refreshModels(true); // the server may have been restarted with others
}

async function receive(chat, messages, reply, run) {
  const body = { ...requestFields(), model: chosenModel()?.id, messages: await requestMessages(messages) };
  if (chat.trims) body.truncation = "auto";
  let savedAt = 0;
  for await (const chunk of completion(body, run.controller.signal, () => (run.heardAt = Date.now()))) {
    const { delta = {}, finish_reason: finish } = chunk.choices[0] ?? {};
    reply.model = chunk.model;
    reply.text += delta.content ?? "";
    reply.reasoning += delta.reasoning_content ?? "";
    if ((delta.content || delta.reasoning_content) && run.chunks++ === 0) run.firstAt = Date.now();
    if (finish) reply.state = finish === "length" ? "cut" : "done";
    if (chunk.timings) {
      const { cache_n, prompt_n, predicted_n, predicted_per_second } = chunk.timings;
      reply.speed = `${predicted_n} tokens, ${predicted_per_second.toFixed(1)} tokens/s`;
      const isFull = cache_n + prompt_n + predicted_n >= modelNamed(chunk.model)?.context_length;
      if (reply.state === "cut" && isFull) reply.problem = { code: "context_length_exceeded" };
    }
    if (hasWords(reply) && Date.now() - savedAt > SAVE_MS) {
      savedAt = Date.now();
      save(chat);
    }
    changed("progress");
  }
}

/** Parsing takes the server's time from the model, so a slow parse is followed by a long pause. */
async function keepParsed(chat, reply, run) {
  while (running.get(chat) === run) {
    const start = Date.now();
    if (!document.hidden && chat === current && (await parse(reply, false))) changed("progress");
    await new Promise((resolve) => setTimeout(resolve, Math.min(PARSE_MS + 10 * (Date.now() - start), 2000)));
  }
  if ((await parse(reply, true)) && chat.messages.includes(reply)) save(chat);
}

/** For replies that a reload or a dead server left partly plain. */
export async function parseLeftovers(chat) {
  for (const reply of chat.messages.filter(({ role }) => role === "assistant")) {
    if (!running.has(chat) && (await parse(reply, true))) changed("progress");
  }
}
