// The dialog of settings. A chat keeps each as the text of its field, whose name is the request's.

import { setText, setValue, ui } from "./dom.js";

const fields = [...ui.settings.elements].filter((field) => field.name);
const numbers = fields.filter((field) => field.type === "number");

for (const field of numbers) field.placeholder = "Default";

export function requestFields(settings) {
  const given = numbers.filter(({ name }) => settings[name]).map(({ name }) => [name, Number(settings[name])]);
  const thinking = settings.thinking ? { chat_template_kwargs: { enable_thinking: settings.thinking === "on" } } : {};
  return { ...Object.fromEntries(given), ...thinking };
}

// If a field is wrong, this opens the dialog at it.
export function checkSettings() {
  if (ui.settings.checkValidity()) return true;
  ui.dialog.showModal();
  return ui.settings.reportValidity();
}

export function drawSettings(settings) {
  for (const field of fields) setValue(field, settings[field.name] ?? "");
  const count = fields.filter(({ name }) => settings[name]).length;
  setText(ui.configure, count ? `Settings (${count})` : "Settings");
  ui.system.hidden = !settings.system?.trim();
  setText(ui.system, settings.system);
}
