// The server's models, and the choice among them.
import { ask } from "./api.js";
import { changed } from "./chats.js";
import { $, whenChanged } from "./dom.js";
import * as local from "./local.js";
import { tell } from "./notices.js";
import { showKeyProblem } from "./settings.js";

let models = [];
let asks = 0;
let told = "";

export const modelNamed = (name) => models.find(({ id }) => id === name);
export const chosenModel = () => modelNamed(local.read("model")) ?? models[0];
export const takesImages = () => Boolean(chosenModel()?.architecture.input_modalities.includes("image"));

const fillPicker = whenChanged((...names) => $("choice").replaceChildren(...names.map((name) => new Option(name, name))));

export function showModels() {
  fillPicker(...models.map(({ id }) => id));
  const name = chosenModel()?.id ?? "quantkit";
  document.title = $("model").textContent = $("model").title = $("choice").value = name;
  $("choice").hidden = models.length < 2;
  $("model").classList.toggle("unseen", models.length > 1);
}

/** Gives its failure, if any. That is not told if `isQuiet`, as when a reply already says the same. */
export async function refreshModels(isQuiet = false) {
  const number = ++asks;
  const { data, problem } = await ask("v1/models").catch((problem) => ({ problem }));
  if (number !== asks) return problem;
  if (data) models = data.filter((model) => model.architecture.output_modalities.includes("text"));
  const message = problem?.message ?? (models.length ? "" : "This server has no model that can chat. Start it with one.");
  if (message ? !isQuiet : $("problem").textContent === told) tell((told = message));
  showKeyProblem(problem?.status === 401 ? message.replace(" under Settings", "") : "");
  changed();
  return problem;
}

$("choice").onchange = () => {
  local.write("model", $("choice").value);
  changed();
};
