// Where a message is written. It shows a chat's draft, and saves each change to it.

import { ask, runningAnswer, stop } from "./answers.js";
import { byId, element, iconButton } from "./dom.js";
import { readImage, thumbnail } from "./images.js";
import { model } from "./models.js";
import { dismiss, notify } from "./notices.js";
import { followEnd } from "./scrolling.js";

const MIRRORED = 4000; // characters, which more than fill the field at its tallest

const input = byId("message");
const touchScreen = matchMedia("(pointer: coarse)");
let chat = null;
let shownImages = [];
let onOpen;
let attaching = new Promise((resolve) => (onOpen = resolve)); // sending and attaching wait for the first chat to open

export function showComposer(current) {
  if (!chat && input.value) current.changeDraft({ content: current.draft.content + input.value }); // typed while loading
  chat = current;
  onOpen();
  const { content, images } = chat.draft;
  if (input.value !== content) input.value = content;
  byId("grower").dataset.text = content.slice(0, MIRRORED);
  byId("editing").hidden = !chat.editing;
  byId("send").disabled = Boolean(runningAnswer(chat.id));
  if (!runningAnswer(chat.id) && document.activeElement === byId("stop")) focusComposer();
  byId("stop").hidden = !runningAnswer(chat.id);
  if (images.length !== shownImages.length || images.some((image, at) => image !== shownImages[at])) {
    shownImages = images;
    byId("attachments").replaceChildren(...images.map(attachment));
  }
}

// On a touch screen the keyboard would cover the answer.
export function focusComposer() {
  if (!touchScreen.matches) input.focus();
}

function attachment(image) {
  function remove() {
    chat.changeDraft({ images: chat.draft.images.filter((each) => each !== image) });
    focusComposer();
  }
  return element("span", {}, thumbnail(image), iconButton("cross", `Remove ${image.name}`, remove));
}

const addImage = (target, image) => target.changeDraft({ images: [...target.draft.images, image] });

function attach(files) {
  const target = chat; // null while the page loads
  dismiss("images");
  if (model.takesImages === false) return notify("images", `${model.id} does not take images.`);
  for (const file of files) {
    attaching = attaching
      .then(() => readImage(file))
      .then(
        (image) => addImage(target ?? chat, image),
        () => notify("images", `${file.name} is not an image that this browser can read.`),
      );
  }
}

async function send() {
  await attaching;
  const { content, images } = chat.draft;
  if (runningAnswer(chat.id) || !(content.trim() || images.length)) return;
  dismiss("images");
  focusComposer();
  ask(chat, chat.submitDraft());
  followEnd();
}

// Safari ends a composition before the keydown of its last key, and then only the key code tells.
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

input.addEventListener("input", () => chat?.changeDraft({ content: input.value.toWellFormed() }));
input.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
  if (touchScreen.matches && !event.ctrlKey && !event.metaKey) return; // its keyboard has no Shift+Enter
  event.preventDefault();
  if (!event.repeat) send();
});
byId("send").addEventListener("click", send);
byId("stop").addEventListener("click", () => stop(chat.id));
byId("cancel-edit").addEventListener("click", () => {
  chat.discardDraft();
  focusComposer();
});

byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => {
  attach([...target.files]);
  target.value = ""; // so that the same file can be picked again
});
input.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // Office programs add a picture of the text that they copy.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach([...files]);
});
for (const type of ["dragover", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault(); // or the browser would leave the page for the file
    if (type === "drop") attach([...event.dataTransfer.files]);
  });
}
