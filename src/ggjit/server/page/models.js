// The model picker, and what the server says of the picked model.

import { fetchJson } from "./api.js";
import { byId, patch } from "./dom.js";
import { dismiss, notify } from "./notices.js";
import { openSettings, recall, remember } from "./settings.js";

const picker = byId("model");

// `context` and `takesImages` are undefined until the server has said.
export let model = {};
export let needsKey = false;

export const hasSeveralModels = () => picker.length > 1;

export async function describeModel(id) {
  const props = await fetchJson(`props?${new URLSearchParams({ model: id })}`).catch(() => ({}));
  return { id, context: props.default_generation_settings?.n_ctx, takesImages: props.modalities?.vision };
}

async function pick(id) {
  picker.value = id;
  document.title = `${id} · ggjit`;
  if (id !== model.id) model = { id };
  const described = await describeModel(id);
  if (id !== model.id) return;
  model = described;
  byId("attach").hidden = !model.takesImages;
}

// Of several models, those that can chat. Asking loads none of them.
async function chatModels(ids) {
  if (ids.length < 2) return ids;
  const shown = await Promise.all(ids.map((model) => fetchJson("api/show", { json: { model } }).catch(() => null)));
  const able = ids.filter((_, at) => shown[at]?.capabilities.includes("completion") ?? true);
  return able.length ? able : ids;
}

// `quiet` is for when the conversation shows the same failure already.
export async function loadModels({ quiet = false } = {}) {
  try {
    const ids = await chatModels((await fetchJson("v1/models")).data.map(({ id }) => id));
    needsKey = picker.hidden = false;
    dismiss("server");
    dispatchEvent(new Event("connected"));
    patch(
      picker,
      ids.map((id) => new Option(id, id)),
    );
    await pick([model.id, recall("model")].find((id) => ids.includes(id)) ?? ids[0]);
  } catch (error) {
    needsKey = error.status === 401;
    const actions = needsKey ? { "Enter the key": () => openSettings("key") } : { Reconnect: () => loadModels() };
    if (quiet) dismiss("server");
    else notify("server", error.message, actions);
  }
}

picker.addEventListener("change", () => {
  remember("model", picker.value);
  pick(picker.value);
});
