// The settings, which all chats and tabs share, and the API key.
import { $, setText } from "./dom.js";
import * as local from "./local.js";

const FIELDS = ["system", "temperature", "max_tokens", "thinking"];
const TAB_KEY = "quantkit:key";

export const apiKey = () => $("key").value.trim();
export const systemMessage = () => $("system").value;

export function requestFields() {
  const number = (id) => ($(id).value === "" ? undefined : Number($(id).value));
  const thinks = { on: true, off: false }[$("thinking").value];
  return { temperature: number("temperature"), max_tokens: number("max_tokens"), enable_thinking: thinks };
}

export function showSettings() {
  for (const id of FIELDS) $(id).value = local.read(id);
  $("remember").checked = Boolean(local.read("key"));
  $("key").value = local.read("key") || $("key").value;
}

export const showKeyProblem = (problem) => setText($("key-problem"), problem);

export function askForKey() {
  if (!$("settings").open) $("settings").showModal();
  $("key").focus();
}

// Whatever is served from this address later can read localStorage, so the key goes there only on request.
function storeKey() {
  local.write("key", $("remember").checked ? apiKey() : "");
  try {
    sessionStorage.setItem(TAB_KEY, apiKey());
  } catch {} // the page then asks again after a reload
}

try {
  $("key").value = sessionStorage.getItem(TAB_KEY) ?? "";
} catch {}
for (const id of FIELDS) $(id).addEventListener("input", () => local.write(id, $(id).value));
for (const id of ["key", "remember"]) $(id).addEventListener("input", storeKey);
$("open-settings").onclick = () => $("settings").showModal();
showSettings();
