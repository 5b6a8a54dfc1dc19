// Whatever the model or the server says reaches the page as text nodes, never as markup.

const byId = (id) => document.getElementById(id);
const [log, scroller, input, dialog, settings] = ["log", "scroller", "message", "dialog", "settings"].map(byId);
const fields = [...settings.elements].filter((field) => field.name);
const setting = (name) => settings.elements[name].value.trim();

let messages = [];
let running = null; // the AbortController of the answer in progress

// The key is forgotten with the tab. A browser may forbid storage altogether.
function eachStored(action) {
  try {
    for (const field of fields) action(field.name === "key" ? sessionStorage : localStorage, `ggjit.${field.name}`, field);
  } catch (error) {
    if (!(error instanceof DOMException)) throw error;
  }
}

function showError(text) {
  byId("error").textContent = text;
  byId("error").hidden = !text;
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (setting("key")) headers.Authorization = `Bearer ${setting("key")}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new Error(`${setting("key") ? "The API key is wrong" : "This server needs an API key"}. Enter it in Settings.`);
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

const describe = (error) => (error instanceof TypeError ? "The server cannot be reached." : error.message);

async function showModel() {
  try {
    const { data } = await (await call("v1/models")).json();
    byId("model").textContent = data[0].id;
    document.title = `${data[0].id} · ggjit`;
    showError("");
  } catch (error) {
    showError(describe(error));
  }
}

function requestBody(turns) {
  const system = setting("system") ? [{ role: "system", content: setting("system") }] : [];
  const body = { messages: [...system, ...turns], stream: true, stream_options: { include_usage: true } };
  for (const field of fields) if (field.type === "number" && field.value) body[field.name] = field.valueAsNumber;
  if (setting("thinking")) body.chat_template_kwargs = { enable_thinking: setting("thinking") === "on" };
  return JSON.stringify(body);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the answer ended.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

// Keeps the end in view, unless the reader has scrolled away from it.
function following(change) {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 48;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

function addTurn(role, text = "") {
  const article = byId("turn").content.firstElementChild.cloneNode(true);
  article.className = role;
  article.ariaLabel = role === "user" ? "You" : "The model";
  const [details, reasoning, content, stats] = ["details", ".reasoning", ".content", ".stats"].map((selector) =>
    article.querySelector(selector),
  );
  content.textContent = text;
  log.append(article);
  scroller.scrollTop = scroller.scrollHeight;
  return { article, details, reasoning, content, stats };
}

function noteEvent(answer, { choices, usage }) {
  const { content, reasoning_content: reasoning } = choices[0]?.delta ?? {};
  answer.reasoning += reasoning ?? "";
  answer.content += content ?? "";
  if (reasoning || content) {
    answer.last = performance.now();
    answer.first ??= answer.last;
    answer.tokens += 1; // near enough until the server's own count comes
  }
  if (choices[0]?.finish_reason === "length") answer.ending = "cut short by the token limit";
  if (usage) answer.tokens = usage.completion_tokens;
}

// Only what is new is added, so that a selection in the text stays.
function extend(element, text) {
  const node = element.firstChild ?? element.appendChild(new Text());
  node.appendData(text.slice(node.length));
}

function showAnswer(turn, { reasoning, content, tokens, first, last, ending }) {
  if (reasoning && turn.details.hidden) Object.assign(turn.details, { hidden: false, open: true });
  if (content && !turn.content.hasChildNodes()) turn.details.open = false;
  if (reasoning) extend(turn.reasoning, reasoning);
  if (content) extend(turn.content, content);
  const count = `${tokens} ${tokens === 1 ? "token" : "tokens"}`;
  // The rate leaves out the wait for the first token, which is the prompt's time.
  const rate = tokens > 1 && last > first && `${(((tokens - 1) * 1000) / (last - first)).toFixed(1)} tokens/s`;
  turn.stats.textContent = [tokens && count, rate, ending].filter(Boolean).join(" · ");
}

function setRunning(controller) {
  const onButton = [byId("send"), byId("stop")].includes(document.activeElement);
  running = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
  if (onButton) input.focus();
}

function setInput(text) {
  input.value = text;
  fitInput();
}

function fitInput() {
  input.style.height = "auto";
  input.style.height = `${input.scrollHeight + 2}px`;
}

async function ask(text) {
  const conversation = messages; // "New chat" may replace it meanwhile
  const question = { role: "user", content: text };
  const [asked, turn] = [addTurn("user", text), addTurn("assistant")];
  const answer = { reasoning: "", content: "", tokens: 0, first: null, last: null, ending: "" };
  const controller = new AbortController();
  let failure = "";
  let frame = null;
  setRunning(controller);
  showError("");
  turn.article.ariaBusy = "true";
  try {
    const body = requestBody([...conversation, question]);
    const response = await call("v1/chat/completions", { method: "POST", body, signal: controller.signal });
    for await (const event of events(response)) {
      noteEvent(answer, event);
      // Tokens can come faster than a long text is laid out.
      frame ??= requestAnimationFrame(() => {
        frame = null;
        following(() => showAnswer(turn, answer));
      });
    }
  } catch (error) {
    failure = controller.signal.aborted ? "" : describe(error);
    answer.ending = failure ? "failed" : "stopped";
  }
  turn.article.ariaBusy = "false";
  if (failure && !answer.tokens) {
    // Nothing came of it, so the message goes back to be sent again.
    asked.article.remove();
    turn.article.remove();
    setInput([text, input.value].filter(Boolean).join("\n"));
  } else {
    conversation.push(question, { role: "assistant", content: answer.content });
  }
  following(() => {
    showAnswer(turn, answer);
    showError(failure);
  });
  setRunning(null);
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = input.value;
  if (running || !text.trim()) return;
  setInput("");
  ask(text);
});
input.addEventListener("input", fitInput);
input.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !dialog.open) running?.abort();
});
byId("stop").addEventListener("click", () => running?.abort());
byId("clear").addEventListener("click", () => {
  running?.abort();
  messages = [];
  log.replaceChildren();
  showError("");
  input.focus();
});
byId("open-settings").addEventListener("click", () => dialog.showModal());
settings.addEventListener("input", () => eachStored((storage, name, field) => storage.setItem(name, field.value)));
dialog.addEventListener("close", () => {
  showModel();
  input.focus();
});

eachStored((storage, name, field) => (field.value = storage.getItem(name) ?? ""));
showModel();
