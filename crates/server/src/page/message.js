// One turn on the screen, with its buttons.

import { SILENT } from "./api.js";
import { addMessage, changeMessage, chooseMessage, getMessage, messagesOf, removeMessage } from "./chats.js";
import { button, copy, element, setText, setValue, submitOnEnter } from "./dom.js";
import { drawMarkdown } from "./markdown.js";
import { PictureList } from "./pictures.js";
import { reply, running, skipMore } from "./replies.js";
import { checkSettings } from "./settings.js";

const NOTES = { unfinished: "unfinished", stopped: "stopped", limit: "cut off at Max tokens" };

const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

// Whether a reply may start in this chat now.
export const mayReply = (chat) => !running.has(chat) && checkSettings();

// A button that cannot be used is only marked so, since a disabled one would drop the focus.
const allow = (control, allowed) => (control.ariaDisabled = String(!allowed));

export class MessageView {
  raw = false;

  constructor(role) {
    this.earlier = button("‹", () => this.step(-1), { ariaLabel: "Previous version" });
    this.later = button("›", () => this.step(1), { ariaLabel: "Next version" });
    this.place = element("small");
    this.pager = element("span", [this.earlier, this.place, this.later], { className: "pager" });
    this.copier = button("Copy", () => copy(this.message.content, this.copier));
    this.actions = element("div", [this.pager, this.copier], { className: "actions" });
    this.node = element("article", role === "user" ? this.makeQuestion() : this.makeReply(), { className: role });
  }

  makeQuestion() {
    this.text = element("div", [], { className: "text", dir: "auto" });
    this.field = element("textarea", [], { ariaLabel: "Edited text", oninput: () => this.edit(this.field.value) });
    this.editor = button("Edit", () => this.edit(this.message.content));
    this.submit = element("button", ["Send edit"], { className: "primary" });
    this.pictures = new PictureList(element("ul", [], { className: "pictures" }));
    this.kept = new PictureList(element("ul", [], { className: "pictures" }), (removed) => {
      changeMessage(this.message.id, { kept: this.kept.pictures.filter(({ id }) => id !== removed) });
      this.field.focus();
    });
    const cancel = button("Cancel", () => this.edit(undefined));
    this.form = element("form", [this.kept.node, this.field, cancel, this.submit]);
    this.form.addEventListener("submit", (event) => {
      event.preventDefault();
      const { chat, parent } = this.message;
      const { kept, pictures } = getMessage(this.message.id);
      const edited = { role: "user", content: this.field.value, pictures: kept ?? pictures };
      if (!(edited.content.trim() || edited.pictures?.length) || !mayReply(chat)) return;
      reply(addMessage(chat, parent, edited));
      this.edit(undefined);
    });
    submitOnEnter(this.field);
    this.actions.append(this.editor);
    return [this.pictures.node, this.text, this.form, this.actions];
  }

  makeReply() {
    this.thoughts = element("div", [], { className: "reasoning", dir: "auto" });
    this.fold = element("details", [element("summary", ["Reasoning"]), this.thoughts]);
    this.answer = element("div", [], { className: "answer" });
    this.source = element("div", [], { className: "raw" });
    this.problem = element("p", [], { className: "problem", role: "alert" });
    this.room = button("Leave out earlier messages and retry", () => this.again({ makeRoom: true }));
    this.repeat = button("Regenerate", () => this.again());
    this.rawSwitch = button("Raw", () => {
      this.raw = !this.raw;
      this.drawAnswer();
    });
    this.status = element("small", [], { className: "status" });
    this.actions.append(this.rawSwitch, this.repeat, this.status);
    this.answer.addEventListener("click", ({ target }) => {
      if (target.matches(".code > button")) copy(target.nextSibling.textContent, target);
    });
    return [this.fold, this.answer, this.source, this.problem, this.room, this.actions];
  }

  step(by) {
    const version = this.versions[this.versions.indexOf(this.message) + by];
    if (version) chooseMessage(version);
  }

  // An edit is stored as it is typed, like a draft.
  edit(text) {
    const moved = (text === undefined) !== this.form.hidden;
    changeMessage(this.message.id, text === undefined ? { edit: text, kept: undefined } : { edit: text });
    this.drawQuestion({ ...this.message, edit: text });
    if (moved) (text === undefined ? this.editor : this.field).focus();
  }

  again(options) {
    const replaced = this.message;
    if (!mayReply(replaced.chat)) return;
    this.repeat.focus();
    reply(replaced.parent, { ...options, replaced });
    const blank = !replaced.content && !replaced.reasoning && replaced.state !== "unfinished";
    if (blank && !messagesOf(replaced.chat).some(({ parent }) => parent === replaced.id)) removeMessage(replaced.id);
  }

  // `run` is the reply that this tab is getting in the chat, if any.
  draw({ message, versions }, run) {
    // A record is replaced when it changes, so most turns cost nothing while a reply grows.
    const same = message === this.message && versions.length === this.versions.length && run === this.run;
    Object.assign(this, { message, versions, run });
    // A picture can arrive from storage while its record stays the same.
    if (same && !message.pictures?.length) return;
    const index = versions.indexOf(message);
    this.pager.hidden = versions.length === 1;
    setText(this.place, `${index + 1} of ${versions.length}`);
    allow(this.earlier, index > 0);
    allow(this.later, index < versions.length - 1);
    if (message.role === "user") this.drawQuestion(message);
    else this.drawReply(message);
  }

  drawQuestion({ content, pictures, edit, kept }) {
    this.pictures.draw(edit === undefined ? pictures : undefined);
    this.kept.draw(edit === undefined ? undefined : (kept ?? pictures));
    this.form.hidden = edit === undefined;
    this.text.hidden = this.actions.hidden = edit !== undefined;
    setText(this.text, content);
    setValue(this.field, edit ?? "");
    allow(this.submit, !this.run);
  }

  drawReply({ id, parent, content, reasoning, model, tokens, rate, skipped, state, error }) {
    const live = this.run?.id === id;
    this.node.ariaBusy = String(live && !this.run.silent);
    this.fold.hidden = !reasoning;
    this.copier.hidden = this.rawSwitch.hidden = !content;
    setText(this.thoughts, reasoning);
    this.drawAnswer();

    this.room.hidden = state !== "full" || !skipMore(parent, skipped);
    const advice = state === "full" && this.room.hidden ? "\nEdit your message to shorten it." : "";
    setText(this.problem, live && this.run.silent ? `${SILENT} Wait, or stop and retry.` : (error ?? "") + advice);
    setText(this.repeat, !live && (error || !(content || reasoning)) ? "Retry" : "Regenerate");
    allow(this.repeat, !this.run);

    const facts = [
      tokens ? count(tokens, "token") : live && "Waiting…",
      rate && `${rate.toFixed(1)} tokens/s`,
      !live && NOTES[state],
      skipped && `without the first ${count(skipped, "message")}`,
      model,
    ];
    setText(this.status, facts.filter(Boolean).join(" · "));
  }

  drawAnswer() {
    this.rawSwitch.ariaPressed = String(this.raw);
    this.answer.hidden = this.raw;
    this.source.hidden = !this.raw;
    setText(this.source, this.raw ? this.message.content : "");
    if (!this.raw) drawMarkdown(this.answer, this.message.content);
  }
}
