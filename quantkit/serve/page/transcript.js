// The current conversation, which stays scrolled to its end unless the reader has scrolled up.
import { answerView } from "./answer.js";
import { current } from "./chats.js";
import { $ } from "./dom.js";
import { questionView } from "./question.js";

const [scroller, log] = [$("scroller"), $("log")];
const views = [];
let follows = true;
let lastTop = 0;

export function showTranscript() {
  const { messages } = current;
  const differing = views.findIndex(({ message }, index) => message !== messages[index]);
  for (const { root } of views.splice(differing < 0 ? views.length : differing)) root.remove();
  for (const message of messages.slice(views.length)) {
    views.push({ message, ...(message.role === "user" ? questionView : answerView)(current, message) });
    log.append(views.at(-1).root);
  }
  views.forEach((view, index) => view.update(index));
  $("trimming").hidden = !current.trims;
}

export function scrollToEnd() {
  follows = true;
  scroller.scrollTop = scroller.scrollHeight;
}

scroller.addEventListener("scroll", () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  follows = scrollHeight - scrollTop - clientHeight < 8 || (follows && scrollTop >= lastTop);
  lastTop = scrollTop;
});
const observer = new ResizeObserver(() => follows && scrollToEnd());
for (const box of [scroller, log]) observer.observe(box);
