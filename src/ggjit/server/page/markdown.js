// Shows Markdown. The server parses it into a tree, of which only the tags and attributes named here become elements.

import { fetchJson } from "./api.js";
import { copyButton } from "./clipboard.js";
import { element, patch } from "./dom.js";

const PLAIN_TAGS = new Set("p br hr em strong s code blockquote ul li thead tbody tr".split(" "));
const SAFE_LINK = /^(https?:\/\/|mailto:)/i;
const ALIGNMENTS = new Map([
  ["text-align:center", "center"],
  ["text-align:right", "right"],
]);
const PATIENCE_MS = 10_000;
const REST = 5; // times as long as a parse took, to leave most of the server's time to the model
const LONGEST_REST_MS = 1000;

function codeBlock(language, code) {
  const caption = element("figcaption", {}, element("span", {}, language), copyButton("Copy the code", code));
  return element("figure", { dir: "ltr" }, caption, element("pre", { tabIndex: 0 }, element("code", {}, code)));
}

function build(node) {
  if (typeof node === "string") return new Text(node);
  const { tag, href, start = 1, style, language } = node;
  if (tag === "pre") return codeBlock(language, node.children[0].replace(/\n$/, ""));
  const made = (name, properties) => element(name, properties, ...node.children.map(build));
  if (tag === "a" && SAFE_LINK.test(href)) return made("a", { href, title: href, target: "_blank", rel: "noreferrer" });
  if (tag === "ol") return made("ol", { start });
  if (tag === "table") return element("div", { className: "table", tabIndex: 0 }, made("table"));
  if (tag === "th" || tag === "td") return made(tag, { className: ALIGNMENTS.get(style) ?? "" });
  if (/^h[1-6]$/.test(tag)) return made(`h${Math.min(Number(tag[1]) + 1, 6)}`); // the page has the only h1
  return made(PLAIN_TAGS.has(tag) ? tag : "span");
}

// Returns a function that shows a growing text in `container`. What the server has not parsed is shown plain.
export function markdownView(container) {
  let parsed = { text: "", tree: [] };
  let [wanted, tried] = ["", ""];
  let [isBusy, isTooLarge] = [false, false];

  function draw(plain) {
    patch(container, [...parsed.tree.map(build), plain && element("p", { className: "plain" }, plain)]);
  }

  async function parse(text) {
    try {
      const { tree } = await fetchJson("markdown", { json: { text }, signal: AbortSignal.timeout(PATIENCE_MS) });
      parsed = { text, tree };
    } catch ({ status }) {
      isTooLarge = status === 413;
      addEventListener("connected", tryAgain, { once: true });
    }
  }

  async function catchUp() {
    if (isBusy) return;
    isBusy = true;
    while (tried !== wanted) {
      const [text, began] = [(tried = wanted), performance.now()];
      if (!isTooLarge) await parse(text);
      const rest = Math.min(REST * (performance.now() - began), LONGEST_REST_MS);
      draw(text.slice(parsed.text.length));
      await new Promise((resolve) => setTimeout(resolve, rest));
    }
    isBusy = false;
  }

  function tryAgain() {
    tried = parsed.text;
    catchUp();
  }

  return (text) => {
    if (text === wanted) return;
    wanted = text;
    if (!parsed.text) draw(text);
    catchUp();
  };
}
