// A chat is a tree of messages: an edit or a new reply is a sibling of the old one, which is kept. Each message is a
// record of its own, so two tabs that add to one chat never write over each other.
//
//   chat/ID      title, draft and its `pictures`, settings, changed
//   message/ID   id, chat, parent, role, content, created, chosen; what replies.js adds; a user's `pictures`, and an
//                unsent `edit` with the pictures that it has `kept`
//   settings     those that were changed last, which a new chat starts with

import { removePictures, urlOf } from "./pictures.js";
import { put, records } from "./store.js";

const TITLE_LENGTH = 80;

// `crypto.randomUUID` is missing on plain HTTP.
export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export function getChat(id) {
  return records.get(`chat/${id}`) ?? { title: "", draft: "", settings: records.get("settings") ?? {}, changed: 0 };
}

export function changeChat(id, change) {
  put(`chat/${id}`, { ...getChat(id), changed: Date.now(), ...change });
}

export function changeSettings(id, change) {
  const { settings, changed } = getChat(id);
  changeChat(id, { settings: { ...settings, ...change }, changed });
  put("settings", getChat(id).settings);
}

export const getMessage = (id) => records.get(`message/${id}`);
export const removeMessage = (id) => put(`message/${id}`, undefined);

export function changeMessage(id, change, options) {
  if (getMessage(id)) put(`message/${id}`, { ...getMessage(id), ...change }, options);
}

function allMessages() {
  return [...records].filter(([key]) => key.startsWith("message/")).map(([, message]) => message);
}

const byAge = (a, b) => a.created - b.created;
export const messagesOf = (chat) => allMessages().filter((message) => message.chat === chat).sort(byAge);

// Later than everything in the chat, even if the clock has been set back.
const now = (chat) => messagesOf(chat).reduce((time, message) => Math.max(time, message.chosen + 1), Date.now());

export function addMessage(chat, parent, fields) {
  const [id, time] = [newId(), now(chat)];
  put(`message/${id}`, { id, chat, parent, created: time, chosen: time, ...fields });
  return id;
}

export function chooseMessage({ id, chat }) {
  changeMessage(id, { chosen: now(chat) });
}

// The conversation that is shown: at each turn the version that was chosen last, and all of that turn's versions.
export function turnsOf(chat) {
  const children = Map.groupBy(messagesOf(chat), (message) => message.parent);
  const turns = [];
  for (let versions = children.get(null); versions; versions = children.get(turns.at(-1).message.id)) {
    turns.push({ message: versions.reduce((a, b) => (b.chosen > a.chosen ? b : a)), versions });
  }
  return turns;
}

// The messages from the chat's start to this one.
export function pathTo(id) {
  const path = [];
  for (let message = getMessage(id); message; message = getMessage(message.parent)) path.push(message);
  return path.reverse();
}

// The pictures come first. One that is gone is left out, after a call of `onGone` with its name.
async function contentOf({ content, pictures }, onGone) {
  const parts = [];
  for (const { id, name } of pictures ?? []) {
    const url = await urlOf(id);
    if (url) parts.push({ type: "image_url", image_url: { url } });
    else onGone(name);
  }
  return parts.length ? [...parts, ...(content ? [{ type: "text", text: content }] : [])] : content;
}

// In the form of a request. A reply that failed before it began is left out.
export async function forModel(system, messages, onGone = () => {}) {
  const turns = system?.trim() ? [{ role: "system", content: system }] : [];
  for (const message of messages.filter((it) => it.content || it.reasoning || it.pictures?.length)) {
    const reasoning = message.reasoning ? { reasoning_content: message.reasoning } : {};
    turns.push({ role: message.role, content: await contentOf(message, onGone), ...reasoning });
  }
  return turns;
}

// Every chat that has a message or a draft, the latest first.
export function listChats() {
  const openings = Map.groupBy(allMessages().filter((message) => !message.parent).sort(byAge), ({ chat }) => chat);
  const stored = [...records.keys()].filter((key) => key.startsWith("chat/")).map((key) => key.slice("chat/".length));
  const chats = [...new Set([...stored, ...openings.keys()])].map((id) => {
    const { title, draft, pictures, changed } = getChat(id);
    const first = openings.get(id)?.[0] ?? { content: draft, pictures };
    const start = (first.content.trim() || first.pictures?.[0]?.name || "").slice(0, TITLE_LENGTH);
    return { id, changed, title: title || start.replace(/\s+/g, " ").toWellFormed() };
  });
  return chats.filter((chat) => chat.title).sort((a, b) => b.changed - a.changed);
}

export function deleteChat(id) {
  for (const message of messagesOf(id)) removeMessage(message.id);
  put(`chat/${id}`, undefined);
  removePictures(`${id}/`);
}

// `messages` is what the API and the terminal's /load take. The rest is everything else that the chat holds.
export async function exportChat(id, title) {
  const { draft, settings, pictures: attached } = getChat(id);
  const versions = messagesOf(id);
  const messages = await forModel(settings.system, turnsOf(id).map((turn) => turn.message));
  const all = [attached, ...versions.map((version) => version.pictures)].flatMap((pictures) => pictures ?? []);
  const pictures = Object.fromEntries(await Promise.all(all.map(async ({ id }) => [id, await urlOf(id)])));
  return JSON.stringify({ title, messages, draft, attached, settings, versions, pictures }, null, 2);
}
