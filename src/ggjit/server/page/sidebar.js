// The list of chats. On a narrow screen it is a popover.

import { runningAnswer, stop } from "./answers.js";
import { byId, element, iconButton, patch } from "./dom.js";
import { exportAll, exportChat } from "./exporting.js";
import { remove, summaries } from "./storage.js";

const deleted = []; // the latest last
let signature = "";

function showDeleted() {
  byId("deleted").hidden = !deleted.length;
  byId("deleted").firstChild.textContent = deleted.length ? `Deleted “${deleted.at(-1).title}”` : "";
  (deleted.length ? byId("undo") : byId("export-all")).focus();
}

async function deleteChat({ id, title, isCurrent }) {
  await stop(id);
  deleted.push({ id, title, isCurrent, restore: await remove(id) });
  if (isCurrent) location.replace("#"); // a new chat
  showDeleted();
}

function row(chat) {
  const { id, title, isDraft, isRunning, isCurrent } = chat;
  const mark = (isDraft || isRunning) && element("small", {}, isDraft ? "Draft " : "Answering ");
  const onclick = () => byId("sidebar").hidePopover();
  return element(
    "li",
    {},
    element("a", { href: `#${id}`, title, dir: "auto", ariaCurrent: isCurrent ? "page" : null, onclick }, mark, title),
    iconButton("export", `Export “${title}”`, () => exportChat(chat)),
    iconButton("bin", `Delete “${title}”`, () => deleteChat(chat)),
  );
}

export function showSidebar(current) {
  const chats = summaries().map((each) => ({
    ...each,
    isRunning: Boolean(runningAnswer(each.id)),
    isCurrent: each.id === current.id,
  }));
  if (signature === JSON.stringify(chats)) return;
  signature = JSON.stringify(chats);
  patch(byId("chats"), chats.map(row));
  byId("no-chats").hidden = chats.length > 0;
  byId("export-all").hidden = !chats.length;
}

byId("export-all").addEventListener("click", exportAll);
byId("undo").addEventListener("click", async () => {
  const { id, isCurrent, restore } = deleted.pop();
  await restore(); // by when the page has been drawn again
  if (isCurrent) location.hash = id;
  showDeleted();
});
