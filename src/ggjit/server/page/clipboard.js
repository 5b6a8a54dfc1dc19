// Buttons that copy a text.

import { button, element } from "./dom.js";
import { announce, notify } from "./notices.js";

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Plain HTTP from another machine, such as a phone, has only the old way.
  const [focused, field] = [document.activeElement, element("textarea", { className: "spoken", value: text })];
  document.body.append(field);
  field.select();
  const copied = document.execCommand("copy");
  field.remove();
  focused.focus();
  if (!copied) throw new Error("the browser refused");
}

export function copyButton(label, text) {
  async function onclick({ currentTarget: { firstChild: caption } }) {
    try {
      await copy(text);
    } catch (error) {
      return notify("copy", `The text was not copied: ${error.message}`);
    }
    announce("Copied");
    caption.data = "Copied";
    setTimeout(() => (caption.data = "Copy"), 1500);
  }
  return button("Copy", onclick, { ariaLabel: label });
}
