// Pictures, as data URLs in IndexedDB, since a few would fill localStorage. A record refers to one as `{ id, name }`.
// An id starts with its chat's, and its picture never changes. What the browser refuses stays in memory.

import { button, element, patchChildren } from "./dom.js";
import { announce } from "./store.js";

// Every request repeats a chat's pictures, and the server takes 16 MiB. A larger or another kind of file is redrawn.
const MOST_BYTES = 1 << 20;
const MOST_PIXELS = 2048;
const KEPT_TYPES = ["image/png", "image/jpeg"];

const NONE = [];

// By id: a data URL, `null` if it is gone, or a promise while it is read.
const urls = new Map();
const unsaved = new Set();
let database;

async function withStore(mode, use) {
  database ??= new Promise((resolve, reject) => {
    const request = indexedDB.open("soliton", 1);
    request.onupgradeneeded = () => request.result.createObjectStore("pictures");
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
  const transaction = (await database).transaction("pictures", mode);
  const request = use(transaction.objectStore("pictures"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

async function toUrl(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, MOST_PIXELS / Math.max(bitmap.width, bitmap.height));
  if (scale === 1 && file.size <= MOST_BYTES && KEPT_TYPES.includes(file.type)) {
    return new Promise((resolve, reject) => {
      const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
      reader.readAsDataURL(file);
    });
  }
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = element("canvas", [], { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  const lossless = canvas.toDataURL("image/png");
  return lossless.length <= MOST_BYTES ? lossless : canvas.toDataURL("image/jpeg", 0.9);
}

// It fails if the file is no picture. The picture is stored before any record refers to it, so other tabs find it.
export async function addPicture(id, file) {
  const url = await toUrl(file);
  urls.set(id, url);
  await withStore("readwrite", (store) => store.put(url, id)).catch(() => unsaved.add(id));
  return { id, name: file.name };
}

// One picture, or with `CHAT/` all of a chat's.
export function removePictures(start) {
  for (const id of [...urls.keys()].filter((id) => id.startsWith(start))) {
    urls.delete(id);
    unsaved.delete(id);
  }
  withStore("readwrite", (store) => store.delete(IDBKeyRange.bound(start, `${start}\uffff`))).catch(() => {});
}

export function urlOf(id) {
  if (!urls.has(id)) {
    const keep = (url) => {
      urls.set(id, url ?? null);
      announce();
      return url ?? null;
    };
    urls.set(id, withStore("readonly", (store) => store.get(id)).then(keep, () => keep(null)));
  }
  return urls.get(id);
}

export function pictureProblem() {
  return unsaved.size ? "The browser would not store a picture, so it lasts only until this page closes." : "";
}

addEventListener("beforeunload", (event) => unsaved.size && event.preventDefault());

// A list of pictures. With `onRemove`, each has a button that calls it.
export class PictureList {
  constructor(node, onRemove = null) {
    Object.assign(this, { node, onRemove });
    node.addEventListener("click", ({ target }) => target.matches("button") && onRemove(target.value));
  }

  draw(pictures = NONE) {
    const states = pictures.map(({ id }) => urlOf(id));
    if (pictures === this.pictures && states.every((state, index) => state === this.states[index])) return;
    Object.assign(this, { pictures, states });
    const item = ({ id, name }, index) => {
      const src = states[index];
      const missing = src === null ? `${name} is no longer stored` : name;
      const shown = typeof src === "string" ? element("img", [], { src, alt: name }) : element("small", [missing]);
      const remove = this.onRemove ? [button("×", null, { value: id, ariaLabel: `Remove ${name}` })] : [];
      return element("li", [shown, ...remove]);
    };
    patchChildren(this.node, pictures.map(item));
  }
}
