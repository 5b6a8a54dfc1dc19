// The settings and their dialog. Each is stored on its own and only when valid, so that tabs cannot undo one another.

import { byId } from "./dom.js";
import { dismiss, notify } from "./notices.js";

const [dialog, form] = [byId("dialog"), byId("settings")];
const fields = [...form.elements].filter((field) => field.name);
const values = {};
let valuesAtOpening = {};

const storageOf = (name) => (name === "key" ? sessionStorage : localStorage); // the key is forgotten with the tab

export function recall(name) {
  try {
    return storageOf(name).getItem(`ggjit.${name}`) ?? "";
  } catch {
    return ""; // a browser may forbid storage altogether
  }
}

export function remember(name, value) {
  try {
    storageOf(name).setItem(`ggjit.${name}`, value);
  } catch {
    notify("settings", "The browser did not save that setting, so it lasts only as long as this page.");
  }
}

function load(field) {
  field.value = recall(field.name);
  if (!field.validity.valid) field.value = "";
  values[field.name] = valuesAtOpening[field.name] = field.value;
}

export const setting = (name) => values[name].trim();

// The fields of a request that the settings decide.
export function requestOptions() {
  const numbers = fields.filter(({ type, name }) => type === "number" && values[name]);
  const options = Object.fromEntries(numbers.map(({ name }) => [name, Number(values[name])]));
  if (values.thinking) options.chat_template_kwargs = { enable_thinking: values.thinking === "on" };
  return options;
}

export function openSettings(focused = "system") {
  valuesAtOpening = { ...values };
  dismiss("settings");
  dialog.showModal();
  form.elements[focused].focus();
}

form.addEventListener("input", ({ target: { name, value, validity } }) => {
  values[name] = validity.valid ? value : valuesAtOpening[name]; // not the "1" that was typed on the way to "15"
  remember(name, values[name]);
});

dialog.addEventListener("close", () => {
  const invalid = fields.filter((field) => !field.validity.valid);
  const reasons = invalid.map(
    (field) => `${field.labels[0].firstChild.data.trim()} was not changed. ${field.validationMessage}`,
  );
  if (invalid.length) notify("settings", reasons.join(" "));
  for (const field of invalid) field.value = values[field.name];
});

addEventListener("storage", ({ key }) => fields.filter(({ name }) => key === `ggjit.${name}`).forEach(load));
fields.forEach(load);
