// Records in localStorage, which every tab shares. Its writes are synchronous, so a reload cannot overtake one.
// What the browser refuses stays in memory, and is offered again with each later write.

// The number is the records' format.
const PREFIX = "soliton.1.";

export const records = new Map();
// The keys whose record, or whose removal, storage does not have yet.
const unsaved = new Set();
const damaged = new Set();
let refusal = null;
let listener = () => {};

export function onChange(callback) {
  listener = callback;
}

export const announce = () => listener();

// `undefined` removes a record. With `later`, it is written along with the next one, or when the page is hidden.
export function put(key, record, { later = false } = {}) {
  if (record) records.set(key, record);
  else records.delete(key);
  unsaved.add(key);
  if (!later) flush();
  listener();
}

function flush() {
  refusal = null;
  // Removals go first, since they make room.
  for (const key of [...unsaved].sort((a, b) => records.has(a) - records.has(b))) {
    try {
      if (records.has(key)) localStorage.setItem(PREFIX + key, JSON.stringify(records.get(key)));
      else localStorage.removeItem(PREFIX + key);
      unsaved.delete(key);
    } catch (error) {
      refusal = error;
    }
  }
}

export function problem() {
  if (refusal?.name === "QuotaExceededError") {
    return "The browser's storage is full, so changes are not being saved. Export and delete some chats.";
  }
  if (refusal) return "The browser blocks storage, so chats last only until this page closes. Export any to keep.";
  return damaged.size ? `Some saved data is damaged, and is not shown: ${[...damaged].join(", ")}.` : "";
}

function read(key) {
  if (unsaved.has(key)) return;
  const text = localStorage.getItem(PREFIX + key);
  records.delete(key);
  damaged.delete(key);
  if (text === null) return;
  try {
    const record = JSON.parse(text);
    if (record?.constructor !== Object) throw new TypeError("not a record");
    records.set(key, record);
  } catch {
    damaged.add(key);
  }
}

function readAll() {
  try {
    const stored = Object.keys(localStorage).filter((name) => name.startsWith(PREFIX));
    new Set([...records.keys(), ...stored.map((name) => name.slice(PREFIX.length))]).forEach(read);
  } catch (error) {
    refusal = error;
  }
}

addEventListener("storage", ({ key, newValue }) => {
  if (key === null) readAll();
  else if (key.startsWith(PREFIX)) {
    const name = key.slice(PREFIX.length);
    // A deletion wins over what this tab has yet to write.
    if (newValue === null) unsaved.delete(name);
    read(name);
  }
  // Another tab may have made room.
  if (refusal && unsaved.size) flush();
  listener();
});
// A page that comes back from the browser's history has missed its events.
addEventListener("pageshow", ({ persisted }) => {
  if (persisted) readAll();
  listener();
});
addEventListener("pagehide", () => unsaved.size && flush());
document.addEventListener("visibilitychange", () => unsaved.size && flush());
addEventListener("beforeunload", (event) => {
  if (unsaved.size) flush();
  if ([...unsaved].some((key) => records.has(key))) event.preventDefault();
});

readAll();
