// The conversation on the screen, which follows a reply's end until the user scrolls up or selects something.

import { turnsOf } from "./chats.js";
import { ui } from "./dom.js";
import { MessageView } from "./message.js";
import { running } from "./replies.js";

// Scrolling down to within this many pixels of the end follows it again.
const NEAR = 24;

const views = [];
let shownChat = null;
let shownRun;
let following = true;
let lastTop = 0;

// Only the direction tells the user's scroll from the reply's growth.
function noteScroll() {
  const { scrollTop, scrollHeight, clientHeight } = ui.log;
  const gap = scrollHeight - scrollTop - clientHeight;
  if (scrollTop < lastTop && gap > 1) following = false;
  if (scrollTop > lastTop && gap < NEAR) following = true;
  lastTop = scrollTop;
}

ui.log.addEventListener("scroll", noteScroll);
// A smooth scroll starts too gently to be seen before the next token would undo it.
ui.log.addEventListener("wheel", ({ deltaY }) => deltaY < 0 && lastTop > 0 && (following = false), { passive: true });

function dropViews(from) {
  for (const view of views.splice(from)) view.node.remove();
}

export function drawLog(chat) {
  noteScroll();
  const run = running.get(chat);
  const opened = chat !== shownChat;
  const growing = run || shownRun;
  if (opened) dropViews(0);
  if (opened || (run && run !== shownRun)) following = true;
  shownChat = chat;
  shownRun = run;

  // A view stands for a turn and not a message, so a button keeps the focus when it changes the turn's version.
  const turns = turnsOf(chat);
  turns.forEach((turn, index) => {
    if (views[index]?.message.role !== turn.message.role) {
      dropViews(index);
      views.push(new MessageView(turn.message.role));
      ui.messages.append(views[index].node);
    }
    views[index].draw(turn, run);
  });
  dropViews(turns.length);

  const selection = getSelection();
  const selecting = !selection.isCollapsed && ui.messages.contains(selection.anchorNode);
  if ((opened || growing) && following && !selecting) ui.log.scrollTop = ui.log.scrollHeight;
  lastTop = ui.log.scrollTop;
}
