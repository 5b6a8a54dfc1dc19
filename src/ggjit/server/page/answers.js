// Gets an answer from the model, and saves it in its chat as it grows.
//
// An answer's `ending` is "unfinished" until it is "done", "stopped", "limit" (of tokens), "context" (which it filled),
// "overflow" (the prompt did not fit) or "failed". Its `start` is the number of the first turn that the model was sent.

import { streamChat } from "./api.js";
import { describeModel, loadModels, model } from "./models.js";
import { announce } from "./notices.js";
import { exchanges, isAnswered, laterStart, messages } from "./prompt.js";
import { requestOptions } from "./settings.js";

const SAVE_MS = 80; // tokens can come faster than they are stored and laid out

const running = new Map(); // chat id → { answer, controller, ended }

export const runningAnswer = (chatId) => running.get(chatId)?.answer;

export async function stop(chatId) {
  running.get(chatId)?.controller.abort();
  await running.get(chatId)?.ended;
}

// Answers `question`. Turns that the same model was last spared stay left out, unless `start` says otherwise.
export function ask(chat, question, start) {
  if (running.has(chat.id)) return;
  const path = chat.pathTo(question.id);
  const previous = exchanges(path, 0).at(-1)?.answer;
  start ??= previous && previous.model === model.id ? previous.start : 0;
  const blank = { content: "", reasoning: "", tokens: 0, ending: "unfinished" };
  const answer = chat.add({ role: "assistant", parent: question.id, model: model.id, start, ...blank });
  const controller = new AbortController();
  const ended = generate(chat, path, answer, controller.signal).then(() => finish(chat, question, answer));
  running.set(chat.id, { answer, controller, ended });
  announce("The model is answering.");
}

// Answers again. With `trim`, more of the oldest turns are left out.
export function askAgain(chat, answer, { trim = false } = {}) {
  if (running.has(chat.id)) return;
  const start = answer.model === model.id ? answer.start : 0;
  if (!isAnswered(answer)) chat.prune(answer);
  ask(chat, chat.turn(answer.parent), trim ? laterStart(chat.pathTo(answer.parent), answer.start) : start);
}

async function generate(chat, path, answer, signal) {
  let saved = answer.tokens;
  const timer = setInterval(() => {
    if (!chat.turn(answer.id))
      stop(chat.id); // another tab has deleted it
    else if (answer.tokens !== saved) chat.save(answer);
    saved = answer.tokens;
  }, SAVE_MS);
  while (answer.ending === "unfinished") {
    try {
      const request = { model: model.id, messages: messages(path, answer.start, model), ...requestOptions() };
      answer.ending = await receive(answer, streamChat(request, signal));
    } catch ({ message, status, code }) {
      const overflow = code === "context_length_exceeded" || status === 413;
      if (signal.aborted) {
        answer.ending = "stopped";
      } else if (overflow && answer.start && exchanges(path, answer.start).length) {
        answer.start = laterStart(path, answer.start); // the user has agreed to this once
      } else {
        Object.assign(answer, { ending: overflow ? "overflow" : "failed", error: { message, status } });
      }
    }
  }
  clearInterval(timer);
}

// Adds the chunks to `answer`, and returns its ending.
async function receive(answer, chunks) {
  let first, reason, total;
  for await (const { choices, usage } of chunks) {
    const { content, reasoning_content: reasoning } = choices[0]?.delta ?? {};
    reason = choices[0]?.finish_reason ?? reason;
    if (content || reasoning) {
      answer.content += content ?? "";
      answer.reasoning += reasoning ?? "";
      answer.tokens += 1; // near enough until the server's own count comes
      first ??= performance.now();
      answer.seconds = (performance.now() - first) / 1000; // without the prompt's time
    }
    if (usage) [answer.tokens, total] = [usage.completion_tokens, usage.total_tokens];
  }
  if (reason !== "length") return "done";
  // The last token is never run, so an answer that fills the context ends one token beyond it.
  return total > (await describeModel(answer.model)).context ? "context" : "limit";
}

function finish(chat, question, answer) {
  running.delete(chat.id);
  if (chat.turn(answer.id)) chat.save(answer);
  announce(answer.ending === "stopped" ? "Stopped." : answer.content);
  // The server may have been started again, with other models or a key.
  if (answer.ending === "failed" || !answer.model) loadModels({ quiet: true });
  if (answer.ending !== "stopped" || isAnswered(answer)) return;
  // Nothing came of it: an earlier answer comes back into view, or else the question goes back to the draft.
  const isEdit = chat.children(question.parent).length > 1;
  if (chat.children(question.id).length > 1) chat.prune(answer);
  else if (!isEdit && !chat.editing && chat.prune(answer)) chat.withdraw(question);
}
