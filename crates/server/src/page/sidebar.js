// The list of chats. On a narrow screen it takes the conversation's place while it is open.

import { changeChat, deleteChat, exportChat, getChat, listChats } from "./chats.js";
import { button, element, patchChildren, ui } from "./dom.js";
import { stop } from "./replies.js";

export function showSidebar(open) {
  ui.menu.ariaExpanded = String(open);
}

// A row's nodes are used again for other chats, so each action looks up the one that is open when it runs.
export function startSidebar(current, startChat) {
  const title = () => listChats().find((chat) => chat.id === current()).title;
  const actions = {
    Rename() {
      const name = prompt("Name this chat", title());
      if (name !== null) changeChat(current(), { title: name.trim(), changed: getChat(current()).changed });
    },
    async Export() {
      const name = title().replace(/[^\p{L}\p{M}\p{N}]+/gu, " ").trim() || "chat";
      const href = URL.createObjectURL(new Blob([await exportChat(current(), title())], { type: "application/json" }));
      element("a", [], { href, download: `${name}.json` }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
    },
    Delete() {
      if (!confirm(`Delete “${title()}”? This cannot be undone.`)) return;
      stop(current());
      deleteChat(current());
      startChat();
    },
  };
  ui.chats.addEventListener("click", ({ target }) => {
    if (target.matches("button")) actions[target.textContent]();
    else if (target.matches("a")) showSidebar(false);
  });
  ui.menu.addEventListener("click", () => showSidebar(ui.menu.ariaExpanded !== "true"));
}

export function drawSidebar(current) {
  const rows = listChats().map(({ id, title }) => {
    const link = element("a", [title], { href: `#${id}`, dir: "auto" });
    if (id !== current) return element("li", [link]);
    const buttons = ["Rename", "Export", "Delete"].map((label) => button(label));
    return element("li", [link, element("div", buttons, { className: "actions" })], { ariaCurrent: "page" });
  });
  patchChildren(ui.chats, [rows.length ? element("ul", rows) : element("small", ["Chats are kept in this browser."])]);
}
