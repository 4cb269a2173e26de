// The pictures of a chat's draft: choosing, pasting or dropping them, and taking them out again.

import { changeChat, getChat, newId } from "./chats.js";
import { setText, ui } from "./dom.js";
import { PictureList, addPicture, removePictures } from "./pictures.js";

// While files are being read, a promise of the end of that.
export let attaching = null;
let list;

function attach(chat, files) {
  const work = async () => {
    const refused = [];
    for (const file of files) {
      const picture = await addPicture(`${chat}/${newId()}/`, file).catch(() => void refused.push(file.name));
      if (picture) changeChat(chat, { pictures: [...(getChat(chat).pictures ?? []), picture] });
    }
    setText(ui.refused, refused.length ? `This browser cannot read ${refused.join(", ")} as a picture.` : "");
    if (attaching === done) attaching = null;
  };
  const done = (attaching = Promise.resolve(attaching).then(work));
}

export function startAttaching(current) {
  list = new PictureList(ui.attached, (removed) => {
    changeChat(current(), { pictures: getChat(current()).pictures.filter(({ id }) => id !== removed) });
    removePictures(removed);
    ui.attach.focus();
  });
  ui.attach.addEventListener("click", () => ui.files.click());
  ui.files.addEventListener("change", () => {
    attach(current(), [...ui.files.files]);
    ui.files.value = "";
  });
  // An office program copies a picture of a text along with the text.
  ui.prompt.addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    attach(current(), [...files]);
  });
  addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  addEventListener("drop", (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    attach(current(), [...event.dataTransfer.files]);
  });
}

export const drawAttached = (chat) => list.draw(getChat(chat).pictures);
