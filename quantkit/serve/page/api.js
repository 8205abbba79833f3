// Requests to the server. Each failure becomes a Problem, whose message gives the cause and a remedy.
import { apiKey } from "./settings.js";

export class Problem extends Error {
  constructor(message, { status = 0, code = null } = {}) {
    super(message);
    Object.assign(this, { status, code });
  }
}

const UNREACHABLE = "The server cannot be reached. Check that it is running, and try again.";
const BROKEN = "The connection broke before the reply ended. Check that the server is running, and try again.";
const FOREIGN = "The answer is not the server's. A proxy or a login page may be in the way: reload the page.";

function keyProblem() {
  if (!apiKey()) return "This server needs an API key. Enter it under Settings.";
  const odd = apiKey().match(/[^ -~]|["']/u)?.[0];
  const code = odd?.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
  return odd
    ? `The API key is wrong. It contains ${odd} (U+${code}), which may have come from copying it. Correct it under Settings.`
    : "The API key is wrong. Correct it under Settings.";
}

function problemOf(status, error) {
  const say = (message) => new Problem(message, { status, code: error?.code });
  if (status === 401) return say(keyProblem());
  if (status === 429) return say("The server is busy with other requests. Try again in a moment.");
  if (status === 413) return say("The conversation is larger than the server accepts. Use smaller images, or start a new chat.");
  if (typeof error?.message === "string") return say(error.message);
  if ([502, 503, 504].includes(status)) {
    return say(`A proxy could not reach the server (HTTP ${status}). Check that the server is running, and try again.`);
  }
  return say(`The request failed${status ? ` with HTTP ${status}` : ""}. See the server's log, and try again.`);
}

async function request(path, body, signal) {
  // A header holds bytes, and the server compares those of UTF-8.
  const key = Array.from(new TextEncoder().encode(apiKey()), (byte) => String.fromCharCode(byte)).join("");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal, cache: "no-store" };
  const response = await fetch(path, options).catch(() => Promise.reject(new Problem(UNREACHABLE)));
  if (!response.ok) throw problemOf(response.status, (await response.json().catch(() => null))?.error);
  return response;
}

export async function ask(path, body) {
  const response = await request(path, body, AbortSignal.timeout(30_000));
  return response.json().catch(() => Promise.reject(new Problem(FOREIGN)));
}

/** The chunks of a chat completion. `onSign` is called at every sign of life, pings included. */
export async function* completion(body, signal, onSign) {
  const response = await request("v1/chat/completions", { ...body, stream: true }, signal);
  if (!response.headers.get("content-type")?.startsWith("text/event-stream")) throw new Problem(FOREIGN);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Problem(BROKEN);
    onSign();
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = parse(data);
      if (chunk.error) throw problemOf(0, chunk.error);
      yield chunk;
    }
  }
}

function parse(data) {
  try {
    return JSON.parse(data);
  } catch {
    throw new Problem(FOREIGN);
  }
}
