// The box for the next message, with its images. Stop is a button of its own, so a double click cannot hit it.
import { changed, current, draftKey, editKey, running, save } from "./chats.js";
import { $, button, element, fitToText, onEnter, whenChanged } from "./dom.js";
import { imageOf, picture } from "./images.js";
import * as local from "./local.js";
import { chosenModel, takesImages } from "./models.js";
import { tell } from "./notices.js";
import { send, stop } from "./replies.js";
import { scrollToEnd } from "./transcript.js";

const box = $("input");
const noImages = () => `${chosenModel()?.id ?? "This model"} does not take images.`;
const fit = whenChanged(() => fitToText(box));

const showAttached = whenChanged((chat, ...images) => {
  const thumbnail = (image) => {
    const remove = button("×", () => {
      save(Object.assign(chat, { attached: chat.attached.filter((other) => other !== image) }));
      box.focus();
    });
    return element("div", {}, picture(image), Object.assign(remove, { ariaLabel: `Remove ${image.name}` }));
  };
  $("attached").replaceChildren(...images.map(thumbnail));
});

export function showComposer() {
  const [draft, isRunning] = [local.read(draftKey(current)), running.has(current)];
  if (box.value !== draft) box.value = draft;
  if (!isRunning && document.activeElement === $("stop")) $("send").focus();
  $("stop").hidden = !isRunning;
  $("send").ariaDisabled = isRunning;
  $("attach").hidden = !takesImages();
  showAttached(current, ...current.attached);
  fit(draft, isRunning, takesImages(), innerWidth);
}

function submit() {
  const [text, images] = [box.value, current.attached];
  if (running.has(current) || !(text.trim() || images.length)) return;
  if (local.read(editKey(current))) return tell("Send or cancel your edit first.");
  if (images.length && chosenModel() && !takesImages()) return tell(`${noImages()} Remove them, or choose another model.`);
  local.hold(draftKey(current), ""); // the stored draft goes once the chat is saved
  current.attached = [];
  send(current, text, images);
  scrollToEnd();
}

async function attach(files) {
  if (!takesImages()) return tell(`${noImages()} Use a model that does.`);
  const chat = current;
  tell("");
  for (const file of files) {
    try {
      const image = await imageOf(file);
      save(Object.assign(chat, { attached: [...chat.attached, image] }));
    } catch (error) {
      tell(error.message);
    }
  }
}

/** For text typed before the chats were loaded, too. */
export function storeDraft() {
  local.write(draftKey(current), box.value);
  changed();
}

export function startComposer() {
  box.oninput = storeDraft;
  onEnter(box, submit);
  $("send").onclick = submit;
  $("stop").onclick = () => stop(current);
  $("attach").onclick = () => $("files").click();
  $("files").onchange = () => {
    attach([...$("files").files]);
    $("files").value = "";
  };
  box.onpaste = (event) => {
    // Office programs add a picture of the text that was copied.
    const { files, types } = event.clipboardData;
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    attach([...files]);
  };
  for (const type of ["dragover", "drop"]) {
    addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      if (type === "drop") attach([...event.dataTransfer.files]);
    });
  }
  addEventListener("resize", showComposer);
}
