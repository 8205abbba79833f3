// Starts the page. The address names the current chat, so reload, Back and bookmarks find it.
import { changed, current, events, load, newId, running, save, select } from "./chats.js";
import { showComposer, startComposer, storeDraft } from "./composer.js";
import { $ } from "./dom.js";
import { refreshModels, showModels } from "./models.js";
import { parseLeftovers } from "./replies.js";
import { askForKey, showSettings } from "./settings.js";
import { isBlank, showSidebar } from "./sidebar.js";
import { scrollToEnd, showTranscript } from "./transcript.js";

let shownId;

function show() {
  // A chat's id changes when two tabs have both changed it.
  if (current.id !== shownId) history.replaceState(null, "", `#${(shownId = current.id)}`);
  for (const part of [showModels, showSidebar, showTranscript, showComposer]) part();
}

function followAddress() {
  select(location.hash.match(/^#([\w-]+)$/)?.[1] ?? newId());
  scrollToEnd();
  parseLeftovers(current);
}

function catchUp() {
  showSettings();
  changed();
}

async function refresh() {
  const problem = await refreshModels();
  if (!problem) parseLeftovers(current);
  return problem;
}

await load();
const typedEarly = $("input").value;
events.addEventListener("change", show);
events.addEventListener("progress", showTranscript);
followAddress();
if (typedEarly && !$("input").value.includes(typedEarly)) {
  $("input").value += typedEarly;
  storeDraft();
}
startComposer();

$("new").onclick = () => {
  if (!isBlank(current)) history.pushState(null, "", `#${newId()}`);
  followAddress();
  $("input").focus();
};
$("key").onchange = refresh;
addEventListener("hashchange", followAddress);
addEventListener("storage", catchUp);
addEventListener("pageshow", ({ persisted }) => persisted && load().then(catchUp));
addEventListener("pagehide", () => [...running].forEach(([chat, run]) => run.chunks && save(chat)));
// The server may have been restarted, with another model, while the user was elsewhere.
for (const type of ["focus", "online"]) addEventListener(type, refresh);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
document.body.dataset.ready = "";
if ((await refresh())?.status === 401) askForKey();
