// What the server offers, and whether it will talk to us: the model picker and the form for the API key.

import { SILENT, listModels, setKey } from "./api.js";
import { getChat, messagesOf } from "./chats.js";
import { element, patchChildren, setText, setValue, ui } from "./dom.js";

export const connection = { models: [], loaded: [], problem: "", locked: false, asking: false };

let attempts = 0;

export async function connect(onChange) {
  const attempt = ++attempts;
  const change = (fields) => {
    if (attempt !== attempts) return;
    Object.assign(connection, fields);
    onChange();
  };
  change({ asking: true });
  try {
    const listed = await listModels((silent) => change({ problem: silent ? SILENT : "" }));
    const [models, loaded] = [listed, listed.filter((model) => model.loaded)].map((all) => all.map(({ id }) => id));
    change({ models, loaded, problem: models.length ? "" : "The server offers no model to chat with.", locked: false });
  } catch (error) {
    change({ problem: error.message, locked: error.code === "invalid_api_key" });
  }
  change({ asking: false });
}

export function unlock(onChange) {
  setKey(ui.key.value.trim());
  ui.key.value = "";
  return connect(onChange);
}

// The one that the picker shows. Each reply names its own, since the server may no longer have the chat's choice.
export function currentModel(chat) {
  const { model } = getChat(chat).settings;
  const offered = (name) => connection.models.includes(name);
  if (offered(model)) return model;
  // With no choice, a chat stays with its model, and a new one takes a model that needs no loading.
  const last = messagesOf(chat).findLast((message) => offered(message.model))?.model;
  return last ?? connection.loaded[0] ?? connection.models[0] ?? model;
}

export function drawConnection(chat) {
  patchChildren(ui.model, connection.models.map((name) => element("option", [name], { value: name })));
  setValue(ui.model, currentModel(chat) ?? "");
  setText(ui.connection, connection.problem);
  if (ui.unlock.hidden !== connection.locked) return;
  ui.unlock.hidden = !connection.locked;
  (connection.locked ? ui.key : ui.prompt).focus();
}
