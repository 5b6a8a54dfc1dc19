// Starts the page: opens the chat that the address names, and draws it again whenever its records change.

import { stop } from "./answers.js";
import { Chat, newId } from "./chat.js";
import { focusComposer, isComposing, showComposer } from "./composer.js";
import { byId } from "./dom.js";
import { loadModels, needsKey } from "./models.js";
import { followEnd } from "./scrolling.js";
import { openSettings } from "./settings.js";
import { showSidebar } from "./sidebar.js";
import { loadChat, loadSummaries, onChange } from "./storage.js";
import { showTurns } from "./turns.js";

let chat = null;
let isStale = false;

// Once for all the changes that one event makes.
function redraw() {
  if (isStale || !chat) return;
  isStale = true;
  queueMicrotask(() => {
    isStale = false;
    showTurns(chat);
    showComposer(chat);
    showSidebar(chat);
  });
}

function show(id) {
  chat = new Chat(id);
  redraw();
  followEnd();
  if (!byId("dialog").open && document.activeElement !== byId("undo")) focusComposer();
}

async function openAddress() {
  if (!location.hash) history.replaceState(null, "", `#${newId()}`);
  const id = location.hash.slice(1);
  await loadChat(id);
  if (location.hash === `#${id}`) show(id);
}

addEventListener("hashchange", openAddress);
byId("new-chat").addEventListener("click", () => {
  if (!chat) return;
  stop(chat.id);
  if (chat.records.summary) history.pushState(null, "", `#${newId()}`);
  show(location.hash.slice(1));
});
byId("open-settings").addEventListener("click", () => openSettings(needsKey ? "key" : "system"));
byId("dialog").addEventListener("close", () => {
  loadModels().then(redraw);
  focusComposer();
});
addEventListener("keydown", (event) => {
  const isCovered = document.querySelector("dialog[open], :popover-open");
  if (event.key === "Escape" && !isCovered && !isComposing(event)) stop(chat?.id);
});

// The first click of two often puts another button under the pointer, such as the next chat's Delete.
function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.closest("button:not(.repeats)")) return;
  event.preventDefault();
  event.stopPropagation();
}
addEventListener("click", ignoreSecondClick, { capture: true });

onChange(redraw);
loadModels().then(redraw);
loadSummaries().then(redraw);
openAddress();
