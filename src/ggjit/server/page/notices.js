// What the page has to tell the user, outside the conversation.

import { button, byId, element, iconButton } from "./dom.js";

const shown = new Map();

// Shows a notice in place of the last one on its topic. `actions` maps the labels of buttons to what they do.
export function notify(topic, text, actions = {}) {
  if (shown.get(topic)?.firstChild.textContent === text) return;
  dismiss(topic);
  const buttons = Object.entries(actions).map(([label, act]) => button(label, act));
  const close = iconButton("cross", "Dismiss", () => dismiss(topic));
  shown.set(topic, element("div", { className: "problem" }, element("p", { role: "alert" }, text), ...buttons, close));
  byId("notices").append(shown.get(topic));
}

export function dismiss(topic) {
  shown.get(topic)?.remove();
  shown.delete(topic);
}

// For screen readers alone.
export function announce(text) {
  byId("announcer").replaceChildren(text);
}
