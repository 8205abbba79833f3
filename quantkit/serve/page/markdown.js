// The server parses Markdown into a tree, and this builds it from a fixed set of elements.
import { ask } from "./api.js";
import { copyButton } from "./clipboard.js";
import { element, setText } from "./dom.js";

const TAGS = new Set("p h1 h2 h3 h4 h5 h6 ul ol li blockquote hr br em strong s code table thead tbody tr th td".split(" "));
const NOTHING = { blocks: [], length: 0, settled: 0, restAt: 0 };
const SHORT_TAIL = 200;

/** Brings `reply.markdown` up to date, and says whether it changed. A growing reply sends only its last blocks. */
export async function parse(reply, isWhole) {
  const [text, known] = [reply.text, reply.markdown ?? NOTHING];
  if (!text || (text.length === known.length && (known.isWhole || !isWhole))) return false;
  const from = isWhole ? NOTHING : known;
  try {
    const { blocks, settled, rest } = await ask("page/markdown", { text: text.slice(from.restAt) });
    reply.markdown = {
      blocks: [...from.blocks.slice(0, from.settled), ...blocks],
      length: text.length,
      settled: from.settled + settled,
      restAt: text.length - rest.length,
      isWhole,
    };
    return true;
  } catch {
    return false; // the text still shows, as it is
  }
}

function build(node) {
  if (typeof node === "string") return node;
  const children = node.children.map(build);
  if (node.tag === "pre") {
    const copy = copyButton("code", () => node.children[0].replace(/\n$/, ""));
    const heading = element("div", { className: "heading" }, element("span", {}, node.language), copy);
    return element("div", { className: "code" }, heading, element("pre", { tabIndex: 0 }, element("code", {}, ...children)));
  }
  if (node.tag === "a" && /^(https?:\/\/|mailto:)/i.test(node.href)) {
    return element("a", { href: node.href, title: node.href, target: "_blank", rel: "noopener noreferrer" }, ...children);
  }
  const made = element(TAGS.has(node.tag) ? node.tag : "span", {}, ...children);
  if (node.tag === "ol") made.start = node.start ?? 1;
  if (node.style) made.style.textAlign = node.style.match(/left|center|right/)?.[0];
  return node.tag === "table" ? element("div", { className: "table", tabIndex: 0 }, made) : made;
}

/** Gives a function that shows a reply in `root`. Blocks that stay the same keep their elements. */
export function markdownView(root) {
  const tail = element("span", { className: "plain" });
  let shown = [];
  return (reply, isLive) => {
    const { blocks, length } = reply.markdown ?? NOTHING;
    tail.remove();
    if (blocks !== shown) {
      const isSame = (index) => blocks[index] === shown[index] || JSON.stringify(blocks[index]) === JSON.stringify(shown[index]);
      let kept = 0;
      while (kept < shown.length && isSame(kept)) kept++;
      while (root.children.length > kept) root.lastChild.remove();
      root.append(...blocks.slice(kept).map(build));
      shown = blocks;
    }
    // What is not parsed yet most likely goes on with the last block.
    const [last, rest] = [root.lastChild, reply.text.slice(length)];
    const inner = isLive && last && rest.length < SHORT_TAIL && ([...last.querySelectorAll("p, li, pre code, td")].at(-1) ?? last);
    setText(tail, rest);
    if (rest) (inner || root).append(tail);
  };
}
