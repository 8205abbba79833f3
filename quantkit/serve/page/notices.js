// What the page says outside the conversation.
import { $, setText } from "./dom.js";

const unsaved = new Map();

export const tell = (problem) => setText($("problem"), problem);
export const announce = (text) => $("announcement").replaceChildren(text);

/** The warning stays until everything that failed has been saved, or deleted. */
export function noteSaving(what, error) {
  if (error) unsaved.set(what, error);
  else unsaved.delete(what);
  const isFull = [...unsaved.values()].some(({ name }) => name === "QuotaExceededError");
  const cause = isFull
    ? "The browser's storage is full. Delete some chats to make room."
    : "The browser refuses to store data for this page. Allow site data in its settings.";
  setText($("storage"), unsaved.size ? `${cause} Until then, what is new lasts only until you reload or leave.` : "");
}

addEventListener("beforeunload", (event) => {
  if (unsaved.size) event.preventDefault();
});
