// Shows the turns of a chat.

import { askAgain, runningAnswer } from "./answers.js";
import { copyButton } from "./clipboard.js";
import { focusComposer } from "./composer.js";
import { arrange, button, byId, element, iconButton, patch } from "./dom.js";
import { problem, statistics } from "./endings.js";
import { thumbnail } from "./images.js";
import { markdownView } from "./markdown.js";
import { exchanges, isAnswered } from "./prompt.js";

const divider = element("p", { className: "divider" }, "The model no longer sees the turns above");
let views = new Map(); // turn id → view

// A button that is about to go, and so hands on the focus.
function action(label, act, properties) {
  function onclick() {
    act();
    focusComposer();
  }
  return button(label, onclick, properties);
}

function versionPicker(chat, turn, versions) {
  const at = versions.indexOf(turn);
  function arrow(icon, label, step) {
    const { id } = versions.at((at + step) % versions.length);
    async function onclick() {
      await chat.show(id); // by when the page has been drawn again
      views.get(id)?.article.querySelector(`.${icon}`).focus();
    }
    return iconButton(icon, label, onclick, { className: `icon repeats ${icon}` });
  }
  const arrows = [arrow("left", "Previous version", -1), arrow("right", "Next version", 1)];
  return element("span", { className: "versions" }, arrows[0], `${at + 1}/${versions.length}`, arrows[1]);
}

function questionView(chat, { id, content, images }) {
  const pictures = images.length && element("div", { className: "images" }, ...images.map(thumbnail));
  const bubble = element(
    "div",
    { className: "bubble" },
    pictures,
    element("div", { className: "content plain", dir: "auto" }, content),
  );
  const tools = element("div", { className: "tools" });
  const article = element("article", { className: "user", ariaLabel: "You" }, bubble, tools);
  function update(turn, { picker }) {
    patch(tools, [picker, copyButton("Copy the question", content), action("Edit", () => chat.edit(id))]);
  }
  return { article, update };
}

function problemBox({ text, actions }, { isLast, isBusy, isLeftOut }) {
  const note = isLeftOut && !isLast && element("p", {}, "Later answers do not see this question.");
  const buttons = Object.entries(actions).map(([label, act]) => action(label, act, { disabled: isBusy }));
  if (!isLast) return element("div", { className: "past" }, element("p", {}, text), note);
  return element("div", { className: "problem" }, element("p", { role: "alert" }, text), ...buttons);
}

function answerView(chat) {
  const [reasoning, content] = ["reasoning plain", "content"].map((className) =>
    element("div", { className, dir: "auto" }),
  );
  const details = element("details", { hidden: true }, element("summary", {}, "Reasoning"), reasoning);
  const end = element("div");
  const article = element("article", { className: "assistant", ariaLabel: "The model" }, details, content, end);
  const showContent = markdownView(content);
  let wasThinking = false;

  function update(answer, { picker, isLast, isBusy, isRunning }) {
    const isThinking = isRunning && !answer.content;
    if (isThinking !== wasThinking) details.open = wasThinking = isThinking; // otherwise it is the reader's to fold
    details.hidden = !answer.reasoning;
    article.ariaBusy = String(isRunning);
    patch(reasoning, [new Text(answer.reasoning)]);
    showContent(answer.content);
    const wrong = !isRunning && problem(chat, answer);
    const tools = element(
      "div",
      { className: "tools" },
      picker,
      !isRunning && answer.content && copyButton("Copy the answer", answer.content),
      !isRunning &&
        !(isLast && wrong?.actions.Retry) &&
        action("Regenerate", () => askAgain(chat, answer), { disabled: isBusy }),
      element("span", { className: "stats" }, statistics(answer)),
    );
    patch(end, [tools, wrong && problemBox(wrong, { isLast, isBusy, isLeftOut: !isAnswered(answer) })]);
  }
  return { article, update };
}

export function showTurns(chat) {
  const [branch, running, earlier] = [chat.branch, runningAnswer(chat.id), views];
  views = new Map();
  const articles = branch.map(({ turn, versions }, at) => {
    const view = earlier.get(turn.id) ?? (turn.role === "user" ? questionView : answerView)(chat, turn);
    const state = { isLast: at === branch.length - 1, isBusy: Boolean(running), isRunning: turn.id === running?.id };
    const signature = JSON.stringify([state, versions.length, turn.role === "assistant" && statistics(turn)]);
    if (view.turn !== turn || view.signature !== signature) {
      view.update(turn, { ...state, picker: versions.length > 1 && versionPicker(chat, turn, versions) });
    }
    views.set(turn.id, Object.assign(view, { turn, signature }));
    view.article.classList.toggle("edited", turn === chat.editing);
    return view.article;
  });
  const start = exchanges(
    branch.map(({ turn }) => turn),
    0,
  ).at(-1)?.answer.start;
  arrange(byId("log"), start ? articles.toSpliced(start, 0, divider) : articles);
}
