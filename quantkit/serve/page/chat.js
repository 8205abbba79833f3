// Whatever a user, the model or the server wrote enters the page as text nodes, never as markup.
const $ = (id) => document.getElementById(id);
let history = [];
let running = null;

function add(parent, tag, className, text = "") {
  const element = Object.assign(document.createElement(tag), { className, textContent: text });
  parent.append(element);
  return element;
}

async function ask(path, options = {}) {
  const key = $("key").value.trim();
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) {
    $("settings").open = true;
    throw new Error("The API key is missing or wrong. Enter it under Settings.");
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the reply ended.");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((event) => !event.startsWith(":"))) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

async function stream(messages, view, signal) {
  const temperature = $("temperature").value === "" ? null : Number($("temperature").value);
  const body = JSON.stringify({ model: $("choice").value, messages, temperature, stream: true });
  let count = 0;
  let start = 0;
  for await (const chunk of chunksOf(await ask("v1/chat/completions", { method: "POST", body, signal }))) {
    const { delta, finish_reason } = chunk.choices[0];
    if (delta.reasoning_content) view.reasoning.append(delta.reasoning_content);
    if (delta.content) view.content.append(delta.content);
    if (chunk.timings) {
      const { predicted_n, predicted_per_second } = chunk.timings;
      const cut = finish_reason === "length" ? ", cut off at the limit" : "";
      view.speed.textContent = `${predicted_n} tokens, ${predicted_per_second.toFixed(1)} tokens/s${cut}`;
    } else if (delta.content || delta.reasoning_content) {
      // Until the server's own figure comes, a chunk counts as a token.
      if (count++ === 0) start = performance.now();
      const seconds = (performance.now() - start) / 1000;
      if (seconds > 0.25) view.speed.textContent = `${((count - 1) / seconds).toFixed(1)} tokens/s`;
    }
  }
}

async function send(text) {
  const chat = history;
  const question = { role: "user", content: text };
  const system = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  const asked = add($("log"), "article", "user content", text);
  const answer = add($("log"), "article", "assistant");
  const view = Object.fromEntries(["reasoning", "content", "speed"].map((name) => [name, add(answer, "div", name)]));
  answer.scrollIntoView();
  running = new AbortController();
  $("send").textContent = "Stop";
  $("input").value = $("problem").textContent = "";
  try {
    await stream([...system, ...chat, question], view, running.signal);
  } catch (error) {
    if (error.name !== "AbortError") $("problem").textContent = error.message;
  }
  if (view.content.textContent || view.reasoning.textContent) {
    chat.push(question, { role: "assistant", content: view.content.textContent });
  } else if (chat === history) {
    // The roles must alternate, so a question with no answer goes back to the box.
    asked.remove();
    answer.remove();
    $("input").value ||= text;
  }
  running = null;
  $("send").textContent = "Send";
}

async function showModel() {
  try {
    const models = (await (await ask("v1/models")).json()).data;
    const names = models.filter((model) => model.architecture.output_modalities.includes("text")).map(({ id }) => id);
    $("choice").replaceChildren(...names.map((name) => new Option(name, name)));
    $("choice").hidden = names.length < 2;
    document.title = $("model").textContent = names.length === 1 ? names[0] : "quantkit";
    $("problem").textContent = "";
  } catch (error) {
    $("problem").textContent = error.message;
  }
}

$("form").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) running.abort();
  else if ($("input").value.trim()) send($("input").value);
});
$("input").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) $("form").requestSubmit();
});
$("clear").addEventListener("click", () => {
  running?.abort();
  history = [];
  $("log").replaceChildren();
  $("problem").textContent = "";
  $("input").focus();
});
$("options").addEventListener("submit", (event) => event.preventDefault());
$("key").addEventListener("change", showModel);
showModel();
