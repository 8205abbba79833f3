// A user's message, as plain text. The last one can be edited.
import { changed, editKey, running } from "./chats.js";
import { copyButton } from "./clipboard.js";
import { $, button, element, fitToText, onEnter, whenChanged } from "./dom.js";
import { picture } from "./images.js";
import * as local from "./local.js";
import { isRefused, send } from "./replies.js";

// An edit is stored after this, so that an emptied box still counts as one.
const MARK = ">";

export function questionView(chat, question) {
  const root = element("article", { className: "user", ariaLabel: "You" });
  const images = element("div", { className: "images" }, ...question.images.map(picture));
  const content = element("div", { className: "content plain", dir: "auto" }, question.text);
  const box = element("textarea", { rows: 1, dir: "auto", ariaLabel: "Edit your message" });
  const actions = (...children) => element("div", { className: "actions" }, ...children);

  function setEdit(value) {
    local.write(editKey(chat), value);
    changed();
    (value ? box : $("input")).focus();
  }

  function resend() {
    if (!box.value.trim() && !question.images.length) return;
    chat.messages.length -= 2;
    local.hold(editKey(chat), "");
    send(chat, box.value, question.images);
    $("input").focus();
  }

  box.oninput = () => setEdit(MARK + box.value);
  box.onkeydown = (event) => void (event.key === "Escape" && !event.isComposing && setEdit(""));
  onEnter(box, resend);

  const draw = whenChanged((canEdit, isEditing, isLeftOut) => {
    if (isEditing) {
      const [cancel, again] = [button("Cancel", () => setEdit(""), "cancel"), button("Send again", resend, "primary")];
      return root.replaceChildren(images, box, actions(cancel, again));
    }
    const note = isLeftOut && element("span", { className: "status" }, "Left out of the conversation");
    const edit = canEdit && button("Edit", () => setEdit(MARK + question.text), "quiet edit");
    root.replaceChildren(images, content, actions(note, copyButton("your message", () => question.text), edit));
  });

  function update(index) {
    const isLast = index === chat.messages.length - 2;
    const canEdit = isLast && !running.has(chat);
    const edit = canEdit ? local.read(editKey(chat)) : "";
    draw(canEdit, Boolean(edit), !isLast && isRefused(chat.messages[index + 1]));
    if (!edit) return;
    if (box.value !== edit.slice(MARK.length)) box.value = edit.slice(MARK.length);
    fitToText(box);
  }

  return { root, update };
}
