import { button, element } from "./dom.js";
import { announce, tell } from "./notices.js";

/** navigator.clipboard is missing over plain HTTP, except on localhost. */
function copyBySelection(text) {
  const [focused, box] = [document.activeElement, element("textarea", { className: "unseen", value: text, readOnly: true })];
  document.body.append(box);
  box.select();
  const isCopied = document.execCommand("copy");
  box.remove();
  focused.focus();
  return isCopied;
}

export function copyButton(what, getText) {
  const made = button("Copy", async () => {
    try {
      await navigator.clipboard.writeText(getText());
    } catch {
      if (!copyBySelection(getText())) return tell("The browser does not allow copying. Select the text and copy it.");
    }
    announce((made.textContent = "Copied"));
    setTimeout(() => (made.textContent = "Copy"), 2000);
  });
  return Object.assign(made, { ariaLabel: `Copy ${what}` });
}
