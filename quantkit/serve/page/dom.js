// Whatever a user, a model or the server wrote enters the page through these, as text nodes.
export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

/** The second click of a double click is ignored, as it may land on a button that the first one put there. */
export const button = (label, action, className = "quiet") =>
  element("button", { className, onclick: (event) => void (event.detail < 2 && action()) }, label);

/** Text that stays the same, or only grows, keeps its selection. */
export function setText(node, text) {
  const old = node.textContent;
  if (old && text.startsWith(old)) node.lastChild.appendData(text.slice(old.length));
  else node.textContent = text;
}

/** Gives a function that runs `draw` only if its arguments differ from the last ones. */
export function whenChanged(draw) {
  let last;
  return (...given) => {
    if (last?.length !== given.length || given.some((one, index) => one !== last[index])) draw(...(last = given));
  };
}

export function fitToText(box) {
  box.parentElement.style.minHeight = `${box.parentElement.offsetHeight}px`; // or the chat's scrolling jumps
  box.style.height = "auto";
  if (box.value) box.style.height = `${box.scrollHeight + box.offsetHeight - box.clientHeight}px`;
  box.parentElement.style.minHeight = "";
}

/** A touch keyboard has no Shift+Enter, so there Enter starts a line. 229 is Safari's end of a composition. */
export function onEnter(box, action) {
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
    if (matchMedia("(pointer: coarse)").matches && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    action();
  });
}
