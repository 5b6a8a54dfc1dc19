// Saves chats as files.

import { Chat } from "./chat.js";
import { element } from "./dom.js";
import { loadChat, summaries } from "./storage.js";

const DOWNLOAD_MS = 60_000; // for the browser to read the file

function download(name, type, text) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_MS);
}

async function loaded(id) {
  await loadChat(id);
  return new Chat(id);
}

function section(heading, { content, images = [], reasoning }) {
  const pictures = images.map(({ url }) => `![image](${url})`);
  const body = [reasoning && reasoning.replace(/^/gm, "> "), ...pictures, content].filter(Boolean);
  return body.length ? `## ${heading}\n\n${body.join("\n\n")}\n\n` : "";
}

// The branch in view, and the draft, as Markdown.
export async function exportChat({ id, title }) {
  const chat = await loaded(id);
  const sections = chat.branch.map(({ turn }) =>
    section(turn.role === "user" ? "You" : (turn.model ?? "The model"), turn),
  );
  const name = title.replace(/[^\p{L}\p{M}\p{N}]+/gu, " ").trim() || "chat";
  download(`${name}.md`, "text/markdown", [...sections, section("Draft", chat.draft)].join(""));
}

// Every version of every turn, as JSON.
export async function exportAll() {
  async function whole({ id, title, updated }) {
    const { turns, draft } = await loaded(id);
    return { id, title, updated: new Date(updated), turns, draft };
  }
  download("ggjit chats.json", "application/json", JSON.stringify(await Promise.all(summaries().map(whole)), null, 2));
}
