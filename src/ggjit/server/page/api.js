// Calls to the server. Each failure is an ApiError whose message can be shown as it is.

import { setting } from "./settings.js";

class ApiError extends Error {
  constructor(message, status, code) {
    super(message);
    Object.assign(this, { status, code });
  }
}

async function refusal(response) {
  const { status, headers } = response;
  const error = (await response.json().catch(() => null))?.error; // a proxy answers in HTML
  let message = error?.message ?? `The server, or a proxy before it, answered with status ${status}.`;
  if (status === 401) message = setting("key") ? "The API key is wrong." : "This server needs an API key.";
  if (status === 429) {
    const seconds = Number(headers.get("Retry-After"));
    message = `The server is busy. Try again in ${seconds > 1 ? `${seconds} seconds` : "a moment"}.`;
  }
  return new ApiError(message, status, error?.code);
}

// A POST if there is `json` to send.
async function call(path, { json, signal } = {}) {
  const headers = { "Content-Type": "application/json" };
  if (setting("key")) headers.Authorization = `Bearer ${setting("key")}`;
  const response = await fetch(path, {
    method: json ? "POST" : "GET",
    body: JSON.stringify(json),
    headers,
    signal,
  }).catch(() => {
    throw new ApiError("The server cannot be reached.");
  });
  if (!response.ok) throw await refusal(response);
  return response;
}

export const fetchJson = async (path, options) => (await call(path, options)).json();

// The chunks of a streamed chat completion.
export async function* streamChat(request, signal) {
  const json = { ...request, stream: true, stream_options: { include_usage: true } };
  const response = await call("v1/chat/completions", { json, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError("The connection closed before the answer ended.");
    const lines = (rest + value).split(/\r?\n/);
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error.message, undefined, chunk.error.code);
      yield chunk;
    }
  }
}
