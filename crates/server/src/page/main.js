// Joins the page's parts. An action changes the store, and the page is then drawn from that, as it is after a change
// in another tab. The address names the open chat, so each tab has its own.

import { attaching, drawAttached, startAttaching } from "./attach.js";
import { addMessage, changeChat, changeSettings, getChat, newId, turnsOf } from "./chats.js";
import { connect, connection, drawConnection, unlock } from "./connection.js";
import { setText, setValue, submitOnEnter, touch, ui } from "./dom.js";
import { drawLog } from "./log.js";
import { mayReply } from "./message.js";
import { pictureProblem } from "./pictures.js";
import { reply, running, stop } from "./replies.js";
import { drawSettings } from "./settings.js";
import { drawSidebar, showSidebar, startSidebar } from "./sidebar.js";
import { onChange, problem } from "./store.js";

let chat;
let frame = 0;

function draw() {
  cancelAnimationFrame(frame);
  frame = 0;
  const { draft, settings } = getChat(chat);
  setValue(ui.prompt, draft);
  setText(ui.storage, problem() || pictureProblem());
  drawAttached(chat);
  // Send stays where it is, so the second half of a double click cannot land on Stop.
  ui.send.ariaDisabled = String(running.has(chat));
  if (!running.has(chat) && document.activeElement === ui.stop) focusPrompt();
  ui.stop.hidden = !running.has(chat);
  drawConnection(chat);
  drawSettings(settings);
  drawSidebar(chat);
  drawLog(chat);
}

function drawSoon() {
  frame ||= requestAnimationFrame(draw);
}

// On a phone that would cover the page with the keyboard.
function focusPrompt() {
  if (!touch.matches) ui.prompt.focus();
}

function openChat() {
  if (!location.hash) history.replaceState(null, "", `#${newId()}`);
  chat = location.hash.slice(1);
  showSidebar(false);
  setText(ui.refused, "");
  draw();
  focusPrompt();
}

function startChat() {
  history.pushState(null, "", `#${newId()}`);
  openChat();
}

function send() {
  const asked = chat;
  if (attaching) return void attaching.then(() => chat === asked && !ui.refused.textContent && send());
  const content = ui.prompt.value;
  const { pictures } = getChat(chat);
  focusPrompt();
  if (!(content.trim() || pictures?.length) || !mayReply(chat)) return;
  const question = addMessage(chat, turnsOf(chat).at(-1)?.message.id ?? null, { role: "user", content, pictures });
  changeChat(chat, { draft: "", pictures: undefined });
  setText(ui.refused, "");
  reply(question);
  draw();
}

function onSubmit(form, action) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

onSubmit(ui.compose, send);
onSubmit(ui.unlock, () => unlock(drawSoon));
submitOnEnter(ui.prompt);
ui.prompt.addEventListener("input", () => changeChat(chat, { draft: ui.prompt.value }));
ui.stop.addEventListener("click", () => stop(chat));
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing && !ui.dialog.open) stop(chat);
});
ui.new.addEventListener("click", startChat);
ui.model.addEventListener("change", () => changeSettings(chat, { model: ui.model.value }));
ui.model.addEventListener("focus", () => connect(drawSoon));
ui.configure.addEventListener("click", () => ui.dialog.showModal());
ui.settings.addEventListener("input", ({ target }) => changeSettings(chat, { [target.name]: target.value }));
addEventListener("hashchange", openChat);
// The server may have been started again, with other models, while the user was elsewhere.
addEventListener("focus", () => connect(drawSoon));
setInterval(() => connection.problem && !connection.locked && !connection.asking && connect(drawSoon), 5000);

onChange(drawSoon);
startSidebar(() => chat, startChat);
startAttaching(() => chat);
openChat();
connect(drawSoon);
