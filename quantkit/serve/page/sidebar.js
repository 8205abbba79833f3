// The list of chats, newest first. One that has only a draft is listed too, or the draft would be lost.
import { chatOf, chats, current, draftKey, newId, remove } from "./chats.js";
import { $, button, element, whenChanged } from "./dom.js";
import * as local from "./local.js";

function titleOf(chat) {
  const { text, images } = chat.messages[0] ?? { text: local.read(draftKey(chat)), images: chat.attached };
  const title = text.trim().slice(0, 80).replace(/\s+/g, " ") || images[0]?.name;
  return title && (chat.messages.length ? title : `Draft: ${title}`);
}

function entry([id, title]) {
  const link = element("a", { href: `#${id}`, title, dir: "auto", ariaCurrent: id === current.id ? "page" : null }, title);
  link.addEventListener("click", () => $("sidebar").togglePopover(false));
  const discard = button("×", () => {
    if (!confirm(`Delete “${title}”? This cannot be undone.`)) return;
    remove(chatOf(id));
    if (id === current.id) location.replace(`#${newId()}`);
    ($("chats").querySelector("a") ?? $("new")).focus();
  });
  return element("li", {}, link, Object.assign(discard, { ariaLabel: `Delete ${title}`, title: "Delete" }));
}

const draw = whenChanged((listed) => {
  const focused = $("chats").querySelector("a:focus")?.hash;
  $("chats").replaceChildren(...JSON.parse(listed).map(entry));
  [...$("chats").querySelectorAll("a")].find(({ hash }) => hash === focused)?.focus();
});

export function showSidebar() {
  local.keysAfter("draft:").forEach(chatOf);
  const age = (chat) => chat.updated || Number.MAX_SAFE_INTEGER;
  const listed = [...chats.values()].sort((a, b) => age(b) - age(a)).map((chat) => [chat.id, titleOf(chat)]);
  draw(JSON.stringify(listed.filter(([, title]) => title)), current.id);
}

export const isBlank = (chat) => !titleOf(chat);
