// Decides which of a chat's turns the model is sent.

import { setting } from "./settings.js";

const IMAGE_CHARACTERS = 2000; // about as much of the context as an image takes

// A question that got nothing is left out of later prompts, since it may be what the server refused.
export const isAnswered = ({ content, reasoning, ending }) => Boolean(content || reasoning || ending === "done");

// The answered pairs of question and answer in a path, from its turn number `start` on.
export function exchanges(path, start) {
  const pairs = path.map((answer, at) => ({ question: path[at - 1], answer, at: at - 1 }));
  return pairs.filter(({ answer, at }) => at >= start && answer.role === "assistant" && isAnswered(answer));
}

// A later start, which leaves out the older half of the text, so that the next several turns fit too.
export function laterStart(path, start) {
  const size = ({ question, answer }) =>
    question.content.length + question.images.length * IMAGE_CHARACTERS + answer.content.length;
  const kept = exchanges(path, start);
  let excess = kept.reduce((sum, each) => sum + size(each), 0) / 2;
  do excess -= size(kept.shift());
  while (excess > 0);
  return kept[0]?.at ?? path.length - 1;
}

function userMessage({ content, images }, withImages) {
  if (!images.length) return { role: "user", content };
  if (!withImages) return { role: "user", content: content || "(an image)" };
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: [...parts, { type: "text", text: content }] };
}

// The messages for a path that ends in a question. Earlier images must not block a model that takes none.
export function messages(path, start, { takesImages = true }) {
  const system = setting("system") ? [{ role: "system", content: setting("system") }] : [];
  const earlier = exchanges(path, start).flatMap(({ question, answer }) => [
    userMessage(question, takesImages),
    { role: "assistant", content: answer.content },
  ]);
  return [...system, ...earlier, userMessage(path.at(-1), true)];
}
