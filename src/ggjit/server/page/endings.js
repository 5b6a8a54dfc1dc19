// Says how an answer went, and offers a way on from one that went wrong.

import { askAgain } from "./answers.js";
import { hasSeveralModels } from "./models.js";
import { exchanges, isAnswered } from "./prompt.js";
import { openSettings, setting } from "./settings.js";

const SHORTEST_SECONDS = 0.02; // tokens that arrive together tell no rate
const ENDINGS = { stopped: "stopped", limit: "cut short by the token limit", context: "cut short by the context" };

export function statistics({ model, tokens, seconds, ending }) {
  const count = tokens && `${tokens} ${tokens === 1 ? "token" : "tokens"}`;
  const rate = tokens > 1 && seconds > SHORTEST_SECONDS && `${((tokens - 1) / seconds).toFixed(1)} tokens/s`;
  return [hasSeveralModels() && model, count, rate, ENDINGS[ending]].filter(Boolean).join(" · ");
}

// What went wrong with an answer that is no longer running, as `text`, and `actions` by their labels. Null if nothing.
export function problem(chat, answer) {
  const { ending, error } = answer;
  const retry = { Retry: () => askAgain(chat, answer) };
  if (ending === "context" || ending === "overflow") {
    const canTrim = exchanges(chat.pathTo(answer.parent), answer.start).length > 0;
    const actions = canTrim
      ? { "Leave out the oldest turns": () => askAgain(chat, answer, { trim: true }) }
      : { "Edit the question": () => chat.edit(answer.parent) };
    if (ending === "context") return { text: "The model's context is full, so the answer was cut short.", actions };
    const alone = setting("system") ? "together with the system prompt" : "by itself";
    const text = canTrim ? "The conversation no longer fits" : `This message is too long ${alone}`;
    return { text: `${text}: ${error.message.split(": ").at(-1)}.`, actions: { ...actions, ...retry } };
  }
  if (error?.status === 401)
    return { text: error.message, actions: { "Enter the key": () => openSettings("key"), ...retry } };
  if (error) return { text: error.message, actions: retry };
  if (ending === "unfinished")
    return { text: "This answer was interrupted, or is running in another tab.", actions: retry };
  return isAnswered(answer) ? null : { text: "The answer was stopped before it began.", actions: retry };
}
